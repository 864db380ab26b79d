workspace(name = "lockstep")

load("//third_party:deps.bzl", "lockstep_dependencies")

lockstep_dependencies()

load("//third_party:development.bzl", "lockstep_development_dependencies")

lockstep_development_dependencies()
