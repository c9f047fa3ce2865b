// The lid-driven cavity at Reynolds number 100, by the D2Q9 lattice-Boltzmann method: a square of
// fluid, stirred by its top wall. It runs on the GPU if there is one and on the CPU if not, checks
// the steady flow against published values, and draws it. Usage: cavity [cells [picture.svg]]
#include <fmt/core.h>
#include <fmt/os.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <warpfuse/warpfuse.hpp>

namespace wf = warpfuse;
using wf::Expr;
using wf::Exprs;

namespace {

constexpr double reynolds = 100;
constexpr double lid_speed = 0.1;   // in cells a step; sound travels at 0.58
constexpr int lid_crossings = 20;   // by then the flow is steady
constexpr double tolerance = 0.02;  // of the lid's speed

/// Each population moves by (x, y) cells in a step. Arrays are [y, x], with the lid at the last y.
struct Direction {
  int x, y;
  double weight;
};
/// Direction 8 - i is the opposite of direction i.
constexpr std::array<Direction, 9> directions{{{-1, -1, 1. / 36},
                                               {0, -1, 1. / 9},
                                               {1, -1, 1. / 36},
                                               {-1, 0, 1. / 9},
                                               {0, 0, 4. / 9},
                                               {1, 0, 1. / 9},
                                               {-1, 1, 1. / 36},
                                               {0, 1, 1. / 9},
                                               {1, 1, 1. / 36}}};

/// The density, and the velocity along x and along y.
auto moments(const Exprs& f) {
  const Expr low = f[0] + f[1] + f[2], high = f[6] + f[7] + f[8];
  const Expr left = f[0] + f[3] + f[6], right = f[2] + f[5] + f[8];
  const Expr density = low + f[3] + f[4] + f[5] + high;
  return std::tuple{density, (right - left) / density, (high - low) / density};
}

/// Each cell pulls in its neighbours' populations. What would come from a wall is the cell's own,
/// bounced back, and the lid gives that a push.
Exprs stream(const Exprs& f) {
  const std::int64_t cells = f[0].shape()[0];
  const Expr x = wf::arange(cells), y = expand_dims(x, 1);
  Exprs arrived;
  for (int i = 0; const Direction& to : directions) {
    const Expr from_x = x - to.x, from_y = y - to.y;
    const Expr wall = (from_x < 0) | (from_x >= cells) | (from_y < 0) | (from_y >= cells);
    const Expr push = where(from_y >= cells, 6 * to.weight * to.x * lid_speed, 0.0);
    arrived.push_back(where(wall, f[8 - i] + push, roll(f[i], {to.y, to.x}, {0, 1})));
    ++i;
  }
  return arrived;
}

/// The populations relax towards equilibrium, at the rate that gives the fluid its viscosity.
Exprs collide(Exprs f) {
  const double viscosity = lid_speed * static_cast<double>(f[0].shape()[0]) / reynolds;
  const double rate = 1 / (3 * viscosity + 0.5);
  const auto [density, u, v] = moments(f);
  const Expr at_rest = 1 - 1.5 * (u * u + v * v);
  for (int i = 0; const Direction& to : directions) {
    const Expr along = to.x * u + to.y * v;
    const Expr equilibrium = to.weight * density * (at_rest + along * (3 + 4.5 * along));
    f[i] += rate * (equilibrium - f[i]);
    ++i;
  }
  return f;
}

/// The steady velocity, [cells, cells, 2], in units of the lid's speed.
Expr simulate(int cells) {
  Exprs f;
  for (const Direction& to : directions) f.push_back(wf::full({cells, cells}, to.weight));
  const auto step = [](const Exprs& before) { return collide(stream(before)); };
  f = wf::iterate(step, f, std::lround(lid_crossings / lid_speed * cells));
  const auto [density, u, v] = moments(f);
  return wf::stack({u, v}, -1) / lid_speed;
}

/// The velocity at points [..., 2] of the unit square. It is linear between the cells' centres, and
/// on from them to the walls.
Expr velocity_at(const Expr& flow, const Expr& points) {
  const std::int64_t cells = flow.shape()[0];
  const Expr place = points * cells - 0.5, corner = clip(floor(place), 0, cells - 2);
  const Exprs cell = unstack(astype(corner, wf::int32), -1);
  const Exprs past = unstack(expand_dims(place - corner, -1), -2);
  const auto along_x = [&](const Expr& y) {
    return (1 - past[0]) * flow(y, cell[0]) + past[0] * flow(y, cell[0] + 1);
  };
  return (1 - past[1]) * along_x(cell[1]) + past[1] * along_x(cell[1] + 1);
}

/// The largest errors of u on the vertical centre line and of v on the horizontal one. The values
/// are from tables I and II of U. Ghia, K. N. Ghia and C. T. Shin, "High-Re solutions for
/// incompressible flow using the Navier-Stokes equations and a multigrid method", Journal of
/// Computational Physics 48 (1982), 387-411.
Expr errors(const Expr& flow) {
  const Expr y = wf::asarray({0.0547, 0.0625, 0.0703, 0.1016, 0.1719, 0.2813, 0.4531, 0.5, 0.6172,
                              0.7344, 0.8516, 0.9531, 0.9609, 0.9688, 0.9766});
  const Expr u =
      wf::asarray({-0.03717, -0.04192, -0.04775, -0.06434, -0.10150, -0.15662, -0.21090, -0.20581,
                   -0.13641, 0.00332, 0.23151, 0.68717, 0.73722, 0.78871, 0.84123});
  const Expr x = wf::asarray({0.0625, 0.0703, 0.0781, 0.0938, 0.1563, 0.2266, 0.2344, 0.5, 0.8047,
                              0.8594, 0.9063, 0.9453, 0.9531, 0.9609, 0.9688});
  const Expr v =
      wf::asarray({0.09233, 0.10091, 0.10890, 0.12317, 0.16077, 0.17507, 0.17527, 0.05454, -0.24533,
                   -0.22445, -0.16914, -0.10313, -0.08864, -0.07391, -0.05906});
  const Expr middle = full_like(x, 0.5);
  return wf::stack({max(abs(velocity_at(flow, wf::stack({middle, y}, -1)).mT()[0] - u)),
                    max(abs(velocity_at(flow, wf::stack({x, middle}, -1)).mT()[1] - v))});
}

// The picture.

constexpr int pixels = 125, shades = 10, streamlines = 9, path_points = 400;

/// Each pixel's speed, as the number of a shade. Slow flow gets more of them.
Expr shading(const Expr& flow) {
  const Expr centres = (wf::arange(pixels) + 0.5) / pixels;
  const Expr velocity = velocity_at(flow, wf::stack(wf::meshgrid({centres, centres}), -1));
  return minimum(floor(shades * pow(vecdot(velocity, velocity), 0.25)), shades - 1);
}

/// [streamlines, path_points, 2]: paths from below the vortex, by the midpoint rule.
Expr trace_streamlines(const Expr& flow) {
  const auto move = [&](const Expr& points) {
    const Expr velocity = velocity_at(flow, points);
    return 0.01 * velocity * expand_dims(rsqrt(vecdot(velocity, velocity)), -1);
  };
  const auto step = [&](const Exprs& at, const Expr& /*number*/) {
    return wf::Stepped{{at[0] + move(at[0] + move(at[0]) / 2)}, at};
  };
  const Expr heights = wf::linspace(0.06, 0.68, streamlines);
  const Expr starts = wf::stack({full_like(heights, 0.6), heights}, -1);
  return moveaxis(wf::iterate(step, {starts}, path_points).records[0], 0, 1);
}

void draw(const wf::Tensor& flow, const std::string& path) {
  const auto shade = wf::jit(shading)(flow).to_vector();
  const auto paths = wf::jit(trace_streamlines)(flow).to_vector();
  auto svg = fmt::output_file(path);
  svg.print(
      "<svg xmlns='http://www.w3.org/2000/svg' width='400' height='436' viewBox='0 0 1000 1090' "
      "font-family='sans-serif' font-size='32' fill='#123'>\n"
      "<rect width='1000' height='1090' fill='white'/>\n"
      "<marker id='arrow' orient='auto' viewBox='-4 -4 8 8' markerWidth='8' markerHeight='8'><path "
      "d='M-4-3l8 3-8 3z'/></marker>\n"
      "<text x='20' y='1060'>at rest</text><text x='560' y='1060'>as fast as the lid</text>\n");
  for (int level = 0; level < shades; ++level) {
    // A square of the legend, and then the runs of pixels in each row.
    svg.print("<path fill='rgb({},{},{})' shape-rendering='crispEdges' d='M{} 1030h40v40h-40",
              255 - 3 * level, 250 - 21 * level, std::max(235 - 40 * level, 50), 140 + 40 * level);
    for (int end = 0, size = 1000 / pixels; end < pixels * pixels;) {
      const int first = end++;
      while (end % pixels != 0 && shade[end] == shade[first]) ++end;
      if (shade[first] != level) continue;
      svg.print("M{0} {1}h{2}v-{3}h-{2}", first % pixels * size, 1000 - first / pixels * size,
                (end - first) * size, size);
    }
    svg.print("'/>\n");
  }
  for (auto at = paths.begin(); at != paths.end(); at += std::ptrdiff_t{2} * path_points) {
    svg.print("<path fill='none' stroke='#123' stroke-width='3' marker-start='url(#arrow)' d='M");
    for (int i = 0; i < 2 * path_points; i += 2) {
      if (i > 0 && at[i - 2] > at[0] && at[i] <= at[0]) break;  // it has gone round once
      svg.print("{:.0f} {:.0f} ", 1000 * at[i], 1000 - 1000 * at[i + 1]);
    }
    svg.print("'/>\n");
  }
  svg.print("</svg>\n");
  svg.close();
}

bool run(int cells, const std::string& picture) {
  const wf::Location location = wf::default_location();
  fmt::print("Simulating {0} by {0} cells on {1}.\n", cells, name(location));
  const wf::Tensor flow = wf::jit(simulate)(cells, wf::Options{.location = location});
  const auto error = wf::jit(errors)(flow).to_vector();
  fmt::print(
      "Largest difference from Ghia, Ghia and Shin (1982), of the lid's speed: "
      "u {:.2f}%, v {:.2f}%\n",
      100 * error[0], 100 * error[1]);
  draw(flow, picture);
  fmt::print("The flow is drawn in {}\n", picture);
  return error[0] <= tolerance && error[1] <= tolerance;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string text = argc > 1 ? argv[1] : "48";
  int cells = 0;
  const char* last = text.data() + text.size();
  if (argc > 3 || std::from_chars(text.data(), last, cells).ptr != last || cells < 2) {
    fmt::print(stderr, "Usage: cavity [cells [picture.svg]], with at least two cells a side\n");
    return 2;
  }
  try {
    if (run(cells, argc > 2 ? argv[2] : "cavity.svg")) return 0;
    fmt::print(stderr, "That is not within {}%.\n", 100 * tolerance);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  return 1;
}
