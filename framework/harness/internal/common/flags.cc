#include "lockstep/harness/internal/common/flags.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "lockstep/harness/internal/common/near_miss.h"
#include "lockstep/harness/world.h"
#include "lockstep/internal/base/status_macros.h"
#include "lockstep/internal/base/text.h"

namespace lockstep::internal::inline harness {
namespace {

// Converts to lower case, and replaces dashes with underscores.
std::string Normalize(std::string_view text) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(text), {{"-", "_"}});
}

bool ParseSwitch(std::string_view text, bool& value) {
  const std::string word = Normalize(text);
  if (word != "on" && word != "off") return absl::SimpleAtob(word, &value);
  value = word == "on";
  return true;
}

bool ParseText(std::string_view text, std::string& value) {
  value = text;
  return !text.empty();
}

// Parses into the member `kField` of Flags with the function `kParse`.
template <auto kField, auto kParse>
bool Into(std::string_view text, Flags& flags) {
  return kParse(text, flags.*kField);
}

bool ParseUpTo(int most, std::string_view text, std::optional<int>& value) {
  int& number = value.emplace();
  return absl::SimpleAtoi(text, &number) && number >= 0 && number <= most;
}

bool ParseSeed(std::string_view text, Flags& flags) {
  flags.seed_was_given = true;
  flags.schedule.clear();
  flags.fault_site.reset();
  if (const size_t colon = text.find(':'); colon != std::string_view::npos) {
    flags.schedule = ParseSchedule(text.substr(colon + 1)).value_or(Schedule());
    flags.fault_site = ParseFaultSite(text.substr(colon + 1));
    if (flags.schedule.empty() && !flags.fault_site) return false;
    text = text.substr(0, colon);
  }
  return Normalize(text).starts_with("0x")
             ? absl::SimpleHexAtoi(text, &flags.seed)
             : absl::SimpleAtoi(text, &flags.seed);
}

bool ParseStart(std::string_view text, Flags& flags) {
  const std::string word = NormalizeName(text);
  flags.start = word == "spawn" ? RankStart::kSpawn : RankStart::kFork;
  return word == "spawn" || word == "fork" || word == "forkserver";
}

bool ParseBackend(std::string_view text, Flags& flags) {
  const auto* const name =
      std::ranges::find(kBackendNames, NormalizeName(text), NormalizeName);
  if (name == std::end(kBackendNames)) return false;
  flags.backend = static_cast<Backend>(name - kBackendNames);
  return true;
}

bool ParseTime(std::string_view text, absl::Duration& time) {
  // If several patterns match, StrReplaceAll() uses the longest.
  std::string word =
      absl::StrReplaceAll(absl::AsciiStrToLower(text), {{" ", ""},
                                                        {"hours", "h"},
                                                        {"hour", "h"},
                                                        {"minutes", "m"},
                                                        {"minute", "m"},
                                                        {"mins", "m"},
                                                        {"min", "m"},
                                                        {"seconds", "s"},
                                                        {"second", "s"},
                                                        {"secs", "s"},
                                                        {"sec", "s"}});
  if (!word.empty() && absl::ascii_isdigit(word.back())) word += 's';
  return absl::ParseDuration(word, &time) && time > absl::ZeroDuration();
}

bool ParseSelection(std::string_view text, Selection& selection) {
  const std::optional<Selection> parsed = Selection::Parse(text);
  if (parsed) selection = *parsed;
  return parsed.has_value();
}

bool ParseGpuLock(std::string_view text, Flags& flags) {
  flags.gpu_lock = text;
  if (bool on; ParseSwitch(text, on))
    flags.gpu_lock = on ? std::optional<std::string>("") : std::nullopt;
  return !text.empty();
}

struct Flag {
  std::string_view name;
  std::string_view placeholder;  // Empty for a switch.
  std::string_view expected;
  std::string_view help;
  bool (*parse)(std::string_view text, Flags& flags);
};

constexpr std::string_view kSwitchValues = "true or false";

constexpr std::string_view kDurations =
    "a positive duration such as 30s or 5m, or inf";
constexpr std::string_view kSelections =
    "none, or a list with commas of all, gpus, gpus:MOST, standalone, "
    "platform, sanitizer, libtorch, cuda, distributed, gloo, nccl, rpc, "
    "predicate and "
    "predicate:WORDS, each of which may have a minus before it";

constexpr Flag kFlags[] = {
    {"seed", "SEED",
     "a whole number from 0 to 2^64 - 1, or a seed from a report, such as "
     "1234:r0.after2",
     "Seeds every rank. The default is 1234, and one more in each further run "
     "of --runs_per_test. A seed from a report may also replay a schedule or a "
     "fault.",
     ParseSeed},
    {"explore", "COUNT", "a number of schedules from 0 to 1000000",
     "Also runs each test under so many schedules that hold ranks back.",
     [](std::string_view text, Flags& flags) {
       return ParseUpTo(kMaxSchedules, text, flags.explore);
     }},
    {"start", "fork|spawn", "fork or spawn",
     "Forks ranks from the fork server (the default), or executes them afresh.",
     ParseStart},
    {"backend", "NAME", "gloo, nccl, gloo_one_gpu, nccl_on_cpu or nccl_one_gpu",
     "Runs each test that has a group once, on this backend, such as "
     "nccl_on_cpu.",
     ParseBackend},
    {"timeout", "DURATION", kDurations,
     "Replaces every test's timeout: 30s, 5m, or inf for none.",
     [](std::string_view text, Flags& flags) {
       return ParseTime(text, flags.timeout.emplace());
     }},
    {"standalone", "", kSwitchValues,
     "Also runs the tests that require Standalone().",
     Into<&Flags::standalone, ParseSwitch>},
    {"check", "", "on or off",
     "Checks collective calls and looks for deadlocks, unless it is =off.",
     Into<&Flags::check, ParseSwitch>},
    {"live_output", "", kSwitchValues,
     "Prints the ranks' output as it comes, each line with its rank.",
     Into<&Flags::live_output, ParseSwitch>},
    {"output_dir", "PATH", "a directory",
     "Keeps each rank's output there, not in Bazel's undeclared outputs.",
     Into<&Flags::output_dir, ParseText>},
    {"timeline", "", kSwitchValues,
     "Writes a timeline of each test, not only of those that fail.",
     Into<&Flags::timeline, ParseSwitch>},
    {"debug", "RANK", "a rank from 0 to 1023",
     "Pauses that rank until a debugger attaches, and suspends all deadlines.",
     [](std::string_view text, Flags& flags) {
       return ParseUpTo(kMaxWorldSize - 1, text, flags.debug_rank);
     }},
    {"run_under", "COMMAND", "a command such as 'gdb --args' or valgrind",
     "Runs rank 0, or that of --lockstep_debug, under the command instead.",
     Into<&Flags::run_under, ParseText>},
    {"require", "LIST", kSelections,
     "Fails the tests that would skip for these requirements, such as gpus. "
     "With all, any skip fails.",
     Into<&Flags::require, ParseSelection>},
    {"select", "LIST", kSelections,
     "Runs only the tests with these requirements, such as gpus,-standalone.",
     Into<&Flags::select, ParseSelection>},
    {"list", "", kSwitchValues,
     "Runs no test, and prints them as JSON with sizes and requirements.",
     [](std::string_view text, Flags& flags) {
       flags.list = Normalize(text) == "json";
       return flags.list || ParseSwitch(text, flags.list);
     }},
    {"batch", "", "on or off",
     "With =off, ranks keep the usual scheduling policy, and Gloo is slower.",
     Into<&Flags::batch, ParseSwitch>},
    {"prestart", "", "on or off",
     "With =off, a case's ranks start only once the case before it has ended.",
     Into<&Flags::prestart, ParseSwitch>},
    {"reuse", "", "on or off",
     "With =off, worlds with ReuseRanks() get fresh ranks for each case too.",
     Into<&Flags::reuse, ParseSwitch>},
    {"gpu_lock", "PATH|off", "a file, or off",
     "The file through which tests that run side by side lease GPUs.",
     ParseGpuLock},
    {"cluster", "", kSwitchValues,
     "Runs the tests across the nodes on which a launcher started this "
     "program.",
     Into<&Flags::cluster, ParseSwitch>},
    {"cluster_dir", "PATH", "a directory",
     "A directory that all nodes share, for their meeting and for SharedDir().",
     Into<&Flags::cluster_dir, ParseText>},
    {"cluster_wait", "DURATION", kDurations,
     "How long nodes wait for each other at the start; the default is 5m.",
     Into<&Flags::cluster_wait, ParseTime>},
    {"cluster_silence", "DURATION", "a duration from 1s to 1h",
     "After how long a silent node counts as lost; the default is 15s.",
     [](std::string_view text, Flags& flags) {
       absl::Duration& time = flags.cluster_silence;
       return ParseTime(text, time) && time >= absl::Seconds(1) &&
              time <= absl::Hours(1);
     }},
};

const Flag* FindFlag(std::string_view name) {
  const Flag* flag = std::ranges::find(kFlags, name, &Flag::name);
  return flag == std::end(kFlags) ? nullptr : flag;
}

absl::Status Set(const Flag& flag, std::string_view source,
                 std::string_view value, Flags& flags) {
  if (flag.parse(absl::StripAsciiWhitespace(value), flags)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(source, " is \"", value, "\", and must be ", flag.expected));
}

std::string FlagName(const Flag& flag) {
  return absl::StrCat("--lockstep_", flag.name);
}

std::string VariableName(const Flag& flag) {
  return "LOCKSTEP_" + absl::AsciiStrToUpper(flag.name);
}

std::vector<std::string> AllNames(std::string (*name_of)(const Flag&)) {
  std::vector<std::string> names(std::size(kFlags));
  std::ranges::transform(kFlags, names.begin(), name_of);
  return names;
}

// Returns the flag that an argument was probably meant to be. Its dashes may be
// missing or replaced by a longer one, and a colon or a space may stand for its
// equals sign. A path or a plain word is not meant as a flag.
std::optional<std::string> LikelyFlag(std::string_view argument) {
  const std::string_view name =
      argument.substr(0, argument.find_first_of("=: "));
  if (name.empty() || name[0] == '.' || absl::StrContains(name, '/') ||
      (name == argument && absl::ascii_isalnum(name[0])))
    return std::nullopt;
  const std::string word = NormalizeName(name);
  return LikelyName(absl::StripPrefix(word, "no"), AllNames(FlagName));
}

absl::Status UnknownFlag(std::string_view typed, std::string_view argument) {
  const std::optional<std::string> likely = LikelyFlag(argument);
  return absl::InvalidArgumentError(absl::StrCat(
      "unknown flag ", typed, ". ",
      likely
          ? "Did you mean " + *likely + "?"
          : "Lockstep's flags are " + absl::StrJoin(AllNames(FlagName), ", ")));
}

std::optional<std::string> LikelyVariable(
    std::string_view name, const std::vector<std::string>& names) {
  // LOCKSTEP_REQUIRE_GPUS=1 has the value in the name.
  if (name.starts_with("LOCKSTEP_REQUIRE_")) return "LOCKSTEP_REQUIRE";
  return LikelyName(name, names);
}

absl::Status ReadVariables(const EnvironmentVariables& variables,
                           Flags& flags) {
  const std::vector<std::string> names = AllNames(VariableName);
  for (const auto& [name, value] : variables) {
    if (absl::StripAsciiWhitespace(value).empty()) continue;
    if (const auto own = std::ranges::find(names, name); own != names.end()) {
      LOCKSTEP_RETURN_IF_ERROR(
          Set(kFlags[own - names.begin()], name, value, flags));
    } else if (const auto likely = LikelyVariable(name, names)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "unknown environment variable \"", name, "\". Did you mean ", *likely,
          "? If the variable is your own, rename it or unset it"));
    }
  }
  return absl::OkStatus();
}

// With --runs_per_test, Bazel sets TEST_RANDOM_SEED to 1, 2 and so on.
absl::Status VarySeedByRun(const EnvironmentVariables& variables,
                           Flags& flags) {
  const auto found = variables.find("TEST_RANDOM_SEED");
  if (flags.seed_was_given || found == variables.end() ||
      absl::StripAsciiWhitespace(found->second).empty())
    return absl::OkStatus();
  int64_t run;
  if (!absl::SimpleAtoi(found->second, &run)) {
    return absl::InvalidArgumentError(
        absl::StrCat(found->first, " is \"", found->second,
                     "\", and must be a whole number"));
  }
  flags.seed += static_cast<uint64_t>(run) - 1;
  return absl::OkStatus();
}

// Parses one flag from the start of `rest`. Returns how many arguments it used,
// which is 0 if the first is not a Lockstep flag.
absl::StatusOr<size_t> ParseOne(absl::Span<char* const> rest, Flags& flags) {
  const std::string_view argument = absl::StripAsciiWhitespace(rest[0]);
  const size_t equals = argument.find('=');
  const std::string_view typed =
      absl::StripAsciiWhitespace(argument.substr(0, equals));
  const std::string normal = Normalize(typed);
  std::string_view name = normal;
  name = absl::StripPrefix(absl::StripPrefix(name, "_"), "_");
  const bool negated = absl::ConsumePrefix(&name, "no");
  if (!typed.starts_with('-') || !absl::ConsumePrefix(&name, "lockstep_")) {
    if (LikelyFlag(argument)) return UnknownFlag(typed, argument);
    return 0;
  }

  const Flag* flag = FindFlag(name);
  const bool has_value = equals != std::string_view::npos;
  if (flag == nullptr ||
      (negated && (has_value || !flag->placeholder.empty()))) {
    return UnknownFlag(typed, argument);
  }
  size_t used = 1;
  std::string_view value;
  if (has_value) {
    value = argument.substr(equals + 1);
  } else if (flag->placeholder.empty()) {
    bool ignored;
    value = negated ? "false" : "true";
    if (!negated && rest.size() > 1 && ParseSwitch(rest[1], ignored)) {
      value = rest[used++];
    }
  } else if (rest.size() > 1 && rest[1][0] != '-') {
    value = rest[used++];
  }
  LOCKSTEP_RETURN_IF_ERROR(Set(*flag, typed, value, flags));
  return used;
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(std::vector<char*>& arguments,
                                 const EnvironmentVariables& variables) {
  Flags flags;
  LOCKSTEP_RETURN_IF_ERROR(ReadVariables(variables, flags));

  std::vector<char*> others;
  absl::Span<char* const> rest = arguments;
  while (!rest.empty() && std::string_view(rest[0]) != "--") {
    LOCKSTEP_ASSIGN_OR_RETURN(const size_t used, ParseOne(rest, flags));
    if (used == 0) others.push_back(rest[0]);
    rest.remove_prefix(std::max<size_t>(used, 1));
  }
  others.insert(others.end(), rest.begin(), rest.end());
  arguments = std::move(others);
  LOCKSTEP_RETURN_IF_ERROR(VarySeedByRun(variables, flags));
  if (!flags.run_under.empty() && !flags.debug_rank) flags.debug_rank = 0;
  if (flags.debug_rank && flags.cluster) {
    return absl::InvalidArgumentError(
        "--lockstep_debug and --lockstep_run_under work on one machine, and "
        "not with --lockstep_cluster");
  }
  if (flags.debug_rank) flags.timeout = absl::InfiniteDuration();
  return flags;
}

std::vector<std::string> FlagsToRerun(const Flags& flags) {
  const std::string replay = flags.fault_site ? FaultSiteText(*flags.fault_site)
                                              : ScheduleText(flags.schedule);
  std::vector<std::string> texts = {absl::StrCat(
      "--lockstep_seed=", flags.seed, replay.empty() ? "" : ":", replay)};
  if (flags.start) {
    texts.emplace_back(flags.start == RankStart::kSpawn
                           ? "--lockstep_start=spawn"
                           : "--lockstep_start=fork");
  }
  if (flags.backend)
    texts.push_back(
        absl::StrCat("--lockstep_backend=", CaseName(*flags.backend)));
  if (flags.timeout && !flags.debug_rank) {
    texts.push_back("--lockstep_timeout=" +
                    absl::FormatDuration(*flags.timeout));
  }
  // Keep the wrapper command, because it may be what caused the failure.
  if (!flags.run_under.empty()) {
    texts.push_back(
        absl::StrCat("--lockstep_debug=", flags.debug_rank.value_or(0)));
    texts.push_back("--lockstep_run_under=" + flags.run_under);
  }
  if (flags.standalone) texts.emplace_back("--lockstep_standalone");
  if (!flags.check) texts.emplace_back("--lockstep_check=off");
  if (!flags.batch) texts.emplace_back("--lockstep_batch=off");
  return texts;
}

std::string FlagHelp() {
  std::string help =
      "Lockstep (each flag is also a variable, such as LOCKSTEP_SEED):\n";
  for (const Flag& flag : kFlags) {
    absl::StrAppend(&help, "  ", FlagName(flag),
                    flag.placeholder.empty() ? "" : "=", flag.placeholder,
                    "\n      ", flag.help, "\n");
  }
  return help;
}

}  // namespace lockstep::internal::inline harness
