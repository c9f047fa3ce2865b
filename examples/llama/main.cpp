// Greedy decoding from a Hugging Face folder: see README.md.
#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "checkpoint.hpp"
#include "cuda_graph.hpp"
#include "model.hpp"

namespace {

constexpr const char* usage = R"(usage: llama [OPTION]... FOLDER TOKEN_ID...
Prints the ids that follow the prompt, up to and including an end token.
  --tokens N         the most new tokens (default: 32)
  --dtype TYPE       bfloat16, float16 or float32 (default: as stored; on the CPU, float32)
  --cpu              run on the CPU even if there is a GPU
  --random-weights   read only the configuration, and make up the weights
  --time             print the time and the bytes of weights for each token, to standard error
  --explain TARGET   print the plans of a step for a GPU such as h200, and run nothing
)";

/// The GPU takes this many steps between two looks for an end token.
constexpr std::int64_t steps_per_look = 8;

struct Arguments {
  std::string folder, target;
  std::vector<std::int64_t> prompt;
  std::int64_t new_tokens = 32;
  std::optional<wf::DType> dtype;
  bool cpu = false, random = false, time = false;
};

std::int64_t parse_integer(std::string_view text, std::string_view what) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) fail("'{}' is not {}", text, what);
  return value;
}

wf::DType parse_dtype(std::string_view text) {
  for (const wf::DType dtype : {wf::bfloat16, wf::float16, wf::float32}) {
    if (name(dtype) == text) return dtype;
  }
  fail("--dtype is bfloat16, float16 or float32, not '{}'", text);
}

Arguments parse_arguments(int argc, char** argv) {
  const option options[] = {
      {"tokens", required_argument, nullptr, 'n'}, {"dtype", required_argument, nullptr, 'd'},
      {"cpu", no_argument, nullptr, 'c'},          {"random-weights", no_argument, nullptr, 'r'},
      {"time", no_argument, nullptr, 't'},         {"explain", required_argument, nullptr, 'e'},
      {"help", no_argument, nullptr, 'h'},         {}};
  Arguments arguments;
  for (int found = 0; (found = getopt_long(argc, argv, "h", options, nullptr)) != -1;) {
    if (found == 'n') arguments.new_tokens = parse_integer(optarg, "a number of tokens");
    if (found == 'd') arguments.dtype = parse_dtype(optarg);
    if (found == 'c') arguments.cpu = true;
    if (found == 'r') arguments.random = true;
    if (found == 't') arguments.time = true;
    if (found == 'e') arguments.target = optarg;
    if (found == '?') fail("see --help for the options");
    if (found == 'h') {
      fmt::print("{}", usage);
      std::exit(0);
    }
  }
  if (optind == argc) fail("no folder was given\n{}", usage);
  arguments.folder = argv[optind];
  for (int i = optind + 1; i < argc; ++i) {
    arguments.prompt.push_back(parse_integer(argv[i], "a token id"));
  }
  return arguments;
}

void check_request(const Arguments& arguments, const Config& config) {
  if (arguments.prompt.empty() && arguments.target.empty()) fail("the prompt has no token ids");
  for (const std::int64_t token : arguments.prompt) {
    if (token < 0 || token >= config.vocabulary) {
      fail("token id {} is outside the vocabulary, 0 to {}", token, config.vocabulary - 1);
    }
  }
  if (arguments.new_tokens < 1) fail("--tokens must be at least 1");
  if (arguments.new_tokens > config.context - std::ssize(arguments.prompt)) {
    fail("a prompt of {} and {} new tokens pass the context of {} (max_position_embeddings)",
         arguments.prompt.size(), arguments.new_tokens, config.context);
  }
  if (arguments.new_tokens > config.window - std::ssize(arguments.prompt)) {
    fail("sliding_window is {}, and a prompt of {} and {} new tokens do not fit in it",
         config.window, arguments.prompt.size(), arguments.new_tokens);
  }
  if (arguments.target.empty() && std::ssize(arguments.prompt) < config.min_length) {
    fail("min_length is {}, which is not supported with a shorter prompt", config.min_length);
  }
}

Model load_model(const Arguments& arguments, Config config) {
  const wf::Location location = arguments.cpu ? wf::Location::cpu() : wf::default_location();
  const auto dtype = [&](wf::DType stored) {
    return arguments.dtype.value_or(location.is_cpu() ? wf::float32 : stored);
  };
  if (arguments.random) {
    const auto draw = wf::jit([](const wf::Shape& shape, wf::DType type, wf::Expr mean) {
      return astype(mean + 0.02 * wf::random::normal(shape), type);
    });
    return {config, dtype(wf::bfloat16), location, [&](const std::string& name, wf::Tensor weight) {
              draw(weight.shape(), weight.dtype(), name.ends_with("norm.weight") ? 1.0 : 0.0,
                   out(weight));
            }};
  }
  Checkpoint checkpoint(arguments.folder);
  // Tied weights may be stored under either name. If both are there, each counts.
  const std::string embeddings = "model.embed_tokens.weight", head = "lm_head.weight";
  const bool only_head = config.tied && checkpoint.has(head) && !checkpoint.has(embeddings);
  if (checkpoint.has(head) && !only_head) config.tied = false;
  Model model(config, dtype(checkpoint.dtype()), location,
              [&](const std::string& name, const wf::Tensor& weight) {
                checkpoint.read(only_head && name == embeddings ? head : name, weight);
              });
  checkpoint.require_all_read();
  return model;
}

/// Prints tokens, and says whether the sequence goes on after them.
bool print_tokens(const std::vector<std::int64_t>& tokens, const Model& model) {
  for (const std::int64_t token : tokens) {
    if (token == Sequence::no_token) {
      fail("the logits are not finite: the weights are damaged, or overflow {}",
           name(model.head.dtype()));
    }
    fmt::print("{}\n", token);
    if (std::fflush(stdout) != 0) fail("the output cannot be written");
    if (std::ranges::count(model.config.end_tokens, token) > 0) return false;
  }
  return true;
}

void generate(const Arguments& arguments, const Model& model) {
  const wf::Location location = model.head.location();
  const std::int64_t given = std::ssize(arguments.prompt);
  const Sequence sequence(model, given + arguments.new_tokens);
  sequence.start(arguments.prompt);
  if (!print_tokens(sequence.tokens(given, 1), model) || arguments.new_tokens == 1) return;

  std::optional<CudaGraph> graph;
  if (!location.is_cpu()) graph.emplace(location, [&](wf::Stream on) { sequence.step(on); });
  const auto start = std::chrono::steady_clock::now();
  std::int64_t steps = 0;
  for (bool goes_on = true; goes_on && 1 + steps < arguments.new_tokens;) {
    const std::int64_t count =
        graph ? std::min(steps_per_look, arguments.new_tokens - 1 - steps) : 1;
    for (int i = 0; i < count; ++i) graph ? graph->replay() : sequence.step();
    goes_on = print_tokens(sequence.tokens(given + 1 + steps, count), model);
    steps += count;
  }
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  if (arguments.time) {
    fmt::print(stderr, "{} steps on {} in {}: {:.4f} ms and {} bytes of weights a token\n", steps,
               name(location), name(model.head.dtype()), time.count() / steps,
               model.bytes_per_step());
  }
}

/// Layers are all alike, so one is enough, and its memory is never touched.
void explain(const Arguments& arguments, Config config) {
  config.layers = 1;
  const Model model(config, arguments.dtype.value_or(wf::bfloat16), wf::Location::cpu(),
                    [](const std::string&, const wf::Tensor&) {});
  Sequence(model, std::ssize(arguments.prompt) + arguments.new_tokens).explain(arguments.target);
}

}  // namespace

int main(int argc, char** argv) try {
  const Arguments arguments = parse_arguments(argc, argv);
  const Config config = read_config(arguments.folder);
  check_request(arguments, config);
  if (arguments.target.empty()) {
    generate(arguments, load_model(arguments, config));
  } else {
    explain(arguments, config);
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "llama: {}\n", error.what());
  return 1;
}
