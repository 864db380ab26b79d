# Prints the C++ of a page as one source file, whose errors name the page's lines.
# A block marked "statements" becomes the body of a function. The variable
# `first` may name a header to include before all.

/^```cpp/ {
  inside = 1
  if (first != "" && code == "") print "#include \"" first "\""
  statements = / statements/
  if (statements) code = code "void Block" NR "() {\n"
  code = code "#line " NR + 1 " \"" FILENAME "\"\n"
  next
}

inside && /^```$/ {
  inside = 0
  if (statements) code = code "}\n"
  next
}

inside && /^#include/ {
  print
  code = code "\n"
  next
}

inside { code = code $0 "\n" }

END { printf "%s", code }
