// cmake_launcher.sh as CMake runs it, with the real compiler and a small
// header.

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "lockstep/e2e/subject.h"

namespace lockstep::e2e {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr char kLibrary[] = R"(#pragma once
#ifndef VALUE
#define VALUE 1
#endif
#undef LAST_WORD
#define LAST_WORD 0
inline int Value() { return VALUE; }
)";

// With -H, GCC marks the precompiled header that it uses with "!".
auto Precompiled() { return SaysLike("(^|\n)! [^\n]*[.]gch\n"); }

class Launcher : public testing::Test {
 protected:
  Launcher() {
    Write("library.h", kLibrary);
    Write("header.h", "#include \"library.h\"\n");
  }

  void Write(const std::string& name, const std::string& text) const {
    fs::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  // Builds and runs a program that begins with `top`, and exits with Value().
  Outcome Run(const std::string& top, const std::string& flags = "") const {
    Write("src/test.cc",
          top + "\nint main() { return Value() + LAST_WORD; }\n");
    const std::string commands = absl::StrCat(
        R"(cd "$ROOT" && "$SCRIPT" "$ROOT/header.h" "$ROOT/cache")",
        R"( "$CC" -H -I "$ROOT" )", flags,
        R"( -MD -MT test.o -MF test.d -o test.o -c "$ROOT/src/test.cc")",
        R"( && "$CC" test.o -o test && ./test)");
    return RunProgram(
        "/bin/bash", {"-c", commands},
        {{"PATH", "/usr/bin:/bin"},
         {"ROOT", root_},
         {"CC", getenv("CC")},
         {"SCRIPT",
          fs::absolute("framework/internal/precompiled/cmake_launcher.sh")}});
  }

  int HeadersInCache() const {
    int count = 0;
    for (const auto& file : fs::recursive_directory_iterator(root_ / "cache"))
      count += file.path().extension() == ".gch";
    return count;
  }

  const internal::PrivateDir dir_ = NewDir();
  const fs::path root_ = dir_.path() / "my project";
};

TEST_F(Launcher, UsesTheHeaderIfTheLeadingIncludesCoverIt) {
  Write("src/own.h", "#include \"library.h\"\n");
  for (const char* top : {
           "#include \"library.h\"",
           "#include <stddef.h>\n#include <library.h>",
           "#include \"own.h\"",
           "// A\n\n/* B\n#define VALUE 2\n*/ # include \"library.h\"  // C",
           "\xEF\xBB\xBF#include \"library.h\"\r\n",
       }) {
    EXPECT_THAT(Run(top), AllOf(Exited(1), Precompiled())) << top;
  }
  EXPECT_EQ(HeadersInCache(), 1);
}

TEST_F(Launcher, CompilesAsUsualIfAMacroComesFirst) {
  Write("src/defines.h", "#define VALUE 2\n");
  Write("src/around.h",
        "#define VALUE 2\n#include \"library.h\"\n#undef VALUE\n");
  for (const char* top : {
           "#define VALUE 2\n#include \"library.h\"",
           "/* A */ #define VALUE 2\n#include \"library.h\"",
           "#include \"defines.h\"\n#include \"library.h\"",
           "#include \"around.h\"",
       }) {
    EXPECT_THAT(Run(top), AllOf(Exited(2), Not(Precompiled()))) << top;
  }
}

TEST_F(Launcher, KeepsTheLastDefinitionOfAMacro) {
  Write("src/own.h", "#undef LAST_WORD\n#define LAST_WORD 5\n");
  EXPECT_THAT(Run("#include \"own.h\"\n#include \"library.h\""), Exited(1));
  EXPECT_THAT(Run("#include \"library.h\"\n#include \"own.h\""), Exited(6));
}

TEST_F(Launcher, DoesNotHideAMissingInclude) {
  EXPECT_THAT(Run("#include <stddef.h>"), Says("was not declared"));
  EXPECT_THAT(Run("#include \"missing.h\""), Says("missing.h: No such file"));
}

TEST_F(Launcher, PrecompilesAgainForFlagsThatMatter) {
  const std::string top = "#include \"library.h\"";
  EXPECT_THAT(Run(top), Exited(1));
  EXPECT_THAT(Run(top, "-Wall -DOTHER -I elsewhere"), Precompiled());
  EXPECT_EQ(HeadersInCache(), 1);
  EXPECT_THAT(Run(top, "-DVALUE=3"), AllOf(Exited(3), Precompiled()));
  EXPECT_THAT(Run(top, "-O2"), AllOf(Exited(1), Precompiled()));
  EXPECT_EQ(HeadersInCache(), 3);
}

TEST_F(Launcher, SeesEditsOfEveryHeader) {
  const std::string top = "#include \"own.h\"\n#include \"library.h\"";
  Write("src/own.h", "");
  EXPECT_THAT(Run(top), AllOf(Exited(1), Precompiled()));
  EXPECT_THAT(ReadFile(root_ / "test.d"), HasSubstr("library.h"));
  Write("library.h", absl::StrCat("#define VALUE 4\n", kLibrary));
  EXPECT_THAT(Run(top), AllOf(Exited(4), Precompiled()));
  Write("library.h", kLibrary);
  EXPECT_THAT(Run(top), AllOf(Exited(1), Precompiled()));
  Write("src/own.h", "#define VALUE 2\n");
  EXPECT_THAT(Run(top), AllOf(Exited(2), Not(Precompiled())));
}

TEST_F(Launcher, SeesAHeaderThatShadowsAnother) {
  const std::string top = "#include <library.h>";
  Write("header.h", "#include <library.h>\n");
  fs::create_directory(root_ / "inner");
  fs::rename(root_ / "library.h", root_ / "inner/library.h");
  EXPECT_THAT(Run(top, "-I inner"), AllOf(Exited(1), Precompiled()));
  Write("library.h", absl::StrCat("#define VALUE 4\n", kLibrary));
  EXPECT_THAT(Run(top, "-I inner"), AllOf(Exited(4), Precompiled()));
}

TEST_F(Launcher, PrefersTheHeaderBesideTheSource) {
  Write("src/library.h", absl::StrCat("#define VALUE 2\n", kLibrary));
  EXPECT_THAT(Run("#include \"library.h\""), Exited(2));
}

TEST_F(Launcher, SeesABranchWhoseLinesStandElsewhereToo) {
  Write("sys/library.h", R"(#pragma once
#define LAST_WORD 0
inline int One() {
  return 1;
}
inline int Two() {
  return 2;
}
inline int Value() {
#ifdef STRICT
  return 2;
#else
  return 1;
#endif
})");
  Write("library.h", "#include \"sys/library.h\"\n");
  Write("src/own.h", "#define STRICT\n");
  EXPECT_THAT(Run("#include \"own.h\"\n#include \"library.h\""), Exited(2));
}

TEST_F(Launcher, KeepsAnOrderThatMayMatter) {
  for (const char* own : {"#pragma pack(1)\n", "namespace testing {}\n"}) {
    Write("src/own.h", own);
    EXPECT_THAT(Run("#include \"own.h\"\n#include \"library.h\""),
                AllOf(Exited(1), Not(Precompiled())));
    EXPECT_THAT(Run("#include \"library.h\"\n#include \"own.h\""),
                AllOf(Exited(1), Precompiled()));
  }
}

TEST_F(Launcher, SharesAHeaderAmongTargetsWithMacrosOfTheirOwn) {
  for (const char* flags : {"-DOWN=1", "-DOWN=2", ""})
    EXPECT_THAT(Run("#include \"library.h\"", flags), Precompiled()) << flags;
  EXPECT_EQ(HeadersInCache(), 1);
}

// GCC refuses a header that was made without a macro whose name it has read.
TEST_F(Launcher, KeepsAMacroThatOnlySkippedLinesName) {
  Write("library.h",
        absl::StrCat(kLibrary, "#if 0\n#if SHARED\n#endif\n#endif\n"));
  EXPECT_THAT(Run("#include \"library.h\"", "-DSHARED=1"), Precompiled());
}

TEST_F(Launcher, CompilesAsUsualWithFlagsThatRuleTheHeaderOut) {
  for (const char* flags : {"-P", "-save-temps", "-fmodules-ts"}) {
    EXPECT_THAT(Run("#include \"library.h\"", flags),
                AllOf(Exited(1), Not(Precompiled())))
        << flags;
  }
}

TEST_F(Launcher, UsesTheHeaderIfCMakeHasFoundNoModules) {
  Write("test.modmap", "$root .\n");
  EXPECT_THAT(Run("#include \"library.h\"",
                  "-fmodules-ts -fmodule-mapper=test.modmap -x c++"),
              AllOf(Exited(1), Precompiled()));
}

TEST_F(Launcher, KeepsFourHeaders) {
  for (int value = 1; value <= 6; ++value) {
    EXPECT_THAT(Run("#include \"library.h\"", absl::StrCat("-DVALUE=", value)),
                AllOf(Exited(value), Precompiled()));
  }
  EXPECT_EQ(HeadersInCache(), 4);
}

}  // namespace
}  // namespace lockstep::e2e
