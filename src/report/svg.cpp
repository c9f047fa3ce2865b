// A roofline as an SVG image: FLOP rate against FLOPs for each byte, both in logarithms.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "report/text.hpp"
#include "support.hpp"
#include "warpfuse/report.hpp"

namespace warpfuse {
namespace {

/// A step, or a whole report.
struct Point {
  std::string label;  // beside its mark
  std::string name;   // in the legend
  std::string bound;
  double bytes = 0, flops = 0, seconds = 0;
  std::optional<double> share;

  /// Work with next to no arithmetic stands at the left edge, as far under the roof as it should.
  double intensity() const { return std::max(flops / std::max(bytes, 1.0), 1 / 64.0); }
  double rate() const { return intensity() * std::max(bytes, 1.0) / seconds; }
};

struct Box {
  double x = 0, y = 0, width = 0, height = 0;  // from its centre

  bool meets(const Box& other) const {
    return 2 * std::abs(x - other.x) < width + other.width &&
           2 * std::abs(y - other.y) < height + other.height;
  }
};

/// From powers of ten to pixels.
struct LogAxis {
  int low = 0, high = 0;
  double from = 0, to = 0;

  double operator()(double value) const {
    return from + (std::log10(value) - low) / (high - low) * (to - from);
  }
};

/// Each stands out on both backgrounds.
std::string_view colour_of(std::string_view bound) {
  return bound == "memory"    ? "#2f81f7"
         : bound == "tensor"  ? "#e0700d"
         : bound == "float32" ? "#2da44e"
                              : "#a371f7";
}

class Chart {
 public:
  Chart(const Report& report, std::vector<Point> points)
      : most_(report.ceilings), points_(std::move(points)) {
    choose_axes();
    const std::size_t listed = std::min(points_.size(), max_listed);
    text(left, 26,
         fmt::format("{:.60}: {}", report.target, report.measured ? "measured" : "predicted"),
         R"(font-size="15" font-weight="bold")");
    text(right + 300, 26, fmt::format("against {} ceilings", most_.origin), R"(text-anchor="end")");
    draw_axes();
    draw_roofs();
    for (const Point& point : points_) {
      if (point.share) dot(x_(point.intensity()), y_(point.rate()), point);
    }
    // Only the longest get a label.
    std::vector<const Point*> longest;
    longest.reserve(points_.size());
    for (const Point& point : points_) longest.push_back(&point);
    std::ranges::stable_sort(longest, std::greater(), &Point::seconds);
    longest.resize(listed);
    std::ranges::sort(longest);
    for (std::size_t row = 0; row < listed; ++row) draw_label(*longest[row], top + 10 + 17.0 * row);
    if (listed < points_.size()) {
      text(right + 24, top + 10 + 17.0 * listed,
           fmt::format("and {} shorter ones", points_.size() - listed));
    }
  }

  /// It brings its own background, so the page's does not matter.
  std::string svg() const {
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" class="warpfuse-roofline" role="img" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="sans-serif" font-size="12" color="#1f2328" fill="currentColor">
<style>@media (prefers-color-scheme: dark) {{
.warpfuse-roofline {{ color: #e6edf3 }} .warpfuse-roofline .paper {{ fill: #0d1117 }}
}}</style>
<rect class="paper" width="{0}" height="{1}" rx="6" fill="#ffffff"/>
{2}</svg>
)",
        right + 316, bottom + 52, body_);
  }

 private:
  static constexpr double left = 96, right = 620, top = 46, bottom = 456;
  static constexpr std::size_t max_listed = 23;
  static constexpr double letter_width = 7.7;  // at most, for digits in common fonts

  void choose_axes() {
    double least = 0.1, greatest = 1000, slowest = most_.bytes / 10;
    for (const Point& point : points_) {
      if (!point.share) continue;
      least = std::min(least, point.intensity());
      greatest = std::max(greatest, point.intensity());
      slowest = std::min(slowest, point.rate());
    }
    const auto below = [](double value) { return static_cast<int>(std::floor(std::log10(value))); };
    const double fastest = std::max({most_.tensor_flops, most_.float32_flops, most_.float64_flops});
    x_ = {below(least), below(std::max(greatest, fastest / most_.bytes)) + 1, left, right};
    y_ = {below(std::min({slowest, most_.bytes * std::pow(10, x_.low), most_.float32_flops,
                          most_.float64_flops})),
          below(2 * fastest) + 1, bottom, top};
  }

  void text(double x, double y, std::string_view content, std::string_view attributes = "") {
    body_ += fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" {}>{}</text>\n", x, y, attributes,
                         escaped(content));
  }
  void line(double x1, double y1, double x2, double y2, std::string_view colour, double width,
            double opacity = 1) {
    body_ += fmt::format(
        "<path d=\"M{:.1f} {:.1f}L{:.1f} {:.1f}\" stroke=\"{}\" stroke-width=\"{}\" "
        "opacity=\"{}\"/>\n",
        x1, y1, x2, y2, colour, width, opacity);
  }
  void dot(double x, double y, const Point& point) {
    body_ += fmt::format(
        "<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"4\" fill=\"{}\" "
        "stroke=\"currentColor\"><title>{}</title></circle>\n",
        x, y, colour_of(point.bound),
        escaped(fmt::format("{} {}: {}", point.label, point.name, scaled(point.seconds, "s"))));
  }

  void draw_axes() {
    for (int power = x_.low; power <= x_.high; ++power) {
      const double value = std::pow(10, power);
      line(x_(value), top, x_(value), bottom, "currentColor", 1, 0.13);
      text(x_(value), bottom + 18, fmt::format("{:g}", value), R"(text-anchor="middle")");
    }
    for (int power = y_.low; power <= y_.high; ++power) {
      const double value = std::pow(10, power);
      line(left, y_(value), right, y_(value), "currentColor", 1, 0.13);
      text(left - 8, y_(value) + 4, scaled(value, "FLOP/s"), R"(text-anchor="end")");
    }
    text((left + right) / 2, bottom + 39,
         "FLOPs for each byte of memory traffic, counted as 1/64 at least",
         R"(text-anchor="middle")");
  }

  /// The label ends at `x`, and stands on `y`.
  void name_roof(std::string_view bound, const std::string& rate, double x, double y) {
    const std::string label = fmt::format("{} {}", bound, rate);
    const double width = 7 * label.size();
    Box box{x - width / 2, y - 12, width, 14};
    while (is_taken(box)) box.y += 12;
    taken_.push_back(box);
    text(x, box.y + 4, label, fmt::format(R"(text-anchor="end" fill="{}")", colour_of(bound)));
  }

  void draw_roofs() {
    const std::pair<std::string_view, double> roofs[] = {{"tensor", most_.tensor_flops},
                                                         {"float32", most_.float32_flops},
                                                         {"float64", most_.float64_flops}};
    const double first = std::pow(10, x_.low);
    double highest = 0;
    for (const Point& point : points_) {
      if (point.share) taken_.push_back({x_(point.intensity()), y_(point.rate()), 10, 10});
    }
    for (const auto& [bound, rate] : roofs) {
      if (bound == "float64" && std::ranges::count(points_, bound, &Point::bound) == 0) continue;
      line(x_(std::max(rate / most_.bytes, first)), y_(rate), right, y_(rate), colour_of(bound), 2);
      name_roof(bound, scaled(rate, "FLOP/s"), right - 4, y_(rate));
      highest = std::max(highest, rate);
    }
    line(left, y_(first * most_.bytes), x_(highest / most_.bytes), y_(highest), colour_of("memory"),
         2);
    name_roof("memory", scaled(most_.bytes, "B/s"), x_(highest / 4 / most_.bytes) - 6,
              y_(highest / 4));
  }

  bool is_taken(const Box& box) const {
    return std::ranges::any_of(taken_, [&](const Box& other) { return box.meets(other); });
  }

  /// In the legend's `row`, and at the nearest free place around the mark.
  void draw_label(const Point& point, double row) {
    dot(right + 28, row - 4, point);
    text(right + 60, row, point.label, R"(text-anchor="end")");
    text(right + 68, row, point.name.size() > 28 ? fmt::format("{:.27}…", point.name) : point.name);
    text(right + 300, row, percent(point.share), R"(text-anchor="end")");
    if (!point.share) return;
    const double x = x_(point.intensity()), y = y_(point.rate());
    const double width = letter_width * point.label.size() + 4;
    const Box inside{(left + right) / 2, (top + bottom) / 2, right - left - 2 * width,
                     bottom - top - 26};
    // Among neighbours, a line says whose label it is.
    const bool crowded =
        std::ranges::count_if(points_, [&](const Point& other) {
          return other.share && std::hypot(x_(other.intensity()) - x, y_(other.rate()) - y) < 24;
        }) > 1;
    for (int distance = crowded ? 26 : 14; distance < 200; distance += 6) {
      // Near the mark only downwards, away from the roof and its name.
      for (int turn = 0; turn < (distance < 60 ? 4 : 12); ++turn) {
        const double angle = (turn + 1.5) * std::numbers::pi / 6;
        const double across = std::cos(angle), down = std::sin(angle);
        const Box box{x + across * distance, y + down * distance, width, 13};

        if (is_taken(box) || !box.meets(inside)) continue;
        if (distance > 14)
          line(x + 4 * across, y + 4 * down, box.x - 8 * across, box.y - 8 * down, "currentColor",
               0.7, 0.6);
        taken_.push_back(box);
        return text(box.x, box.y + 4, point.label, R"(text-anchor="middle")");
      }
    }
  }

  Ceilings most_;
  std::vector<Point> points_;
  LogAxis x_, y_;
  std::vector<Box> taken_;  // by marks and labels
  std::string body_;
};

std::string chart_of(const Report& report, std::vector<Point> points) {
  const Ceilings& most = report.ceilings;
  if (!(std::min({most.bytes, most.tensor_flops, most.float32_flops, most.float64_flops}) > 0)) {
    fail("a roofline needs a report from explain or profile, and this one has no ceilings");
  }
  return Chart(report, std::move(points)).svg();
}

}  // namespace

std::string Report::svg() const {
  std::vector<Point> points;
  for (const Report* pass : {this, backward.get()}) {
    for (std::size_t i = 0; pass != nullptr && i < pass->steps.size(); ++i) {
      const StepReport& step = pass->steps[i];
      points.push_back({fmt::format("{}{}", pass == this ? "" : "b", i),
                        fmt::format("{}: {}", step.family, summary(step.operations)), step.bound,
                        1.0 * step.bytes, 1.0 * step.flops, step.seconds, step.share});
    }
  }
  return chart_of(*this, std::move(points));
}

std::string roofline_svg(const std::vector<std::pair<std::string, Report>>& reports) {
  if (reports.empty()) fail("roofline_svg: there are no reports");
  const Report& first = reports[0].second;
  std::vector<Point> points;
  for (const auto& [name, report] : reports) {
    if (report.target != first.target || report.measured != first.measured) {
      fail(
          "roofline_svg: the reports must be of one GPU, and all measured or all predicted; '{}' "
          "differs",
          name);
    }
    Point point{
        std::to_string(points.size() + 1), name, "memory", 0, 0, report.seconds(), report.share()};
    double longest = 0;
    for (const StepReport& step : report.steps) {
      point.bytes += step.bytes;
      point.flops += step.flops;
      if (step.seconds > longest) point.bound = step.bound;
      longest = std::max(longest, step.seconds);
    }
    points.push_back(std::move(point));
  }
  return chart_of(first, std::move(points));
}

}  // namespace warpfuse
