# A project's own targets for the libraries in a conda prefix. Their macros show
# that Lockstep took them.

load("@rules_cc//cc:defs.bzl", "cc_library")

[
    cc_library(
        name = name,
        hdrs = glob(["include/%s/**" % folder for folder in folders]),
        defines = ["OWN_%s=1" % name],
        features = ["system_include_paths"],
        includes = [
            "include",
            "include/torch/csrc/api/include",
        ],
        linkopts = ["-Wl,-rpath,PREFIX/lib"] + ["PREFIX/" + file for file in glob(["lib/lib%s.so" % each for each in libraries])],
        visibility = ["//visibility:public"],
    )
    for name, folders, libraries in [
        ("abseil", ["absl"], ["absl_*"]),
        ("googletest", ["gmock", "gtest"], ["gmock", "gtest"]),
        ("libtorch", ["ATen", "c10", "caffe2", "fmt", "kineto", "nlohmann", "tensorpipe", "torch"], ["c10", "torch", "torch_cpu"]),
    ]
]
