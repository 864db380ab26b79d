# Compares two outputs of `gcc -E -dD`: a source's includes after the precompiled
# header, which ends at the line `end`, and the same includes by themselves.
# Succeeds if they have the same lines in some order and leave the same macros,
# and the order gives no sign of mattering.

FNR == 1 { sign = NR == 1 ? 1 : -1 }
NF == 0 { next }

$0 == end {
  past_header = 1
  next
}

# A line marker, such as: # 12 "file.h" 1 3
$1 == "#" {
  file = $0
  sub(/^[^"]*"/, "", file)
  sub(/"[ 0-9]*$/, "", file)
  folder = file
  sub(/[^\/]*$/, "", folder)
  if (file ~ /\/stdc-predef\.h$/) c_library = folder
  is_system = /"( [12])? 3( 4)?$/
  in_c_library = is_system && c_library != "" && index(folder, c_library) == 1 &&
    (folder == c_library || (folder ~ /\/(sys|bits)\/$/ && folder !~ /c\+\+/))
  if (/" 1( 3)?( 4)?$/ && !entered[sign, file]++) {
    if (!past_header) precompiled[file]
    if (order_matters && (file in precompiled) && !in_c_library) differs = 1
  }
  next
}

$1 == "#define" || $1 == "#undef" {
  name = $2
  sub(/\(.*/, "", name)
  names[name]
  macros[sign, name] = $1 == "#define" ? $0 : ""
  next
}

# The C library words some declarations by which of its headers comes first.
!in_c_library { surplus[$0] += sign }

# A pragma, or an overload in a library's namespace, affects the headers after it.
sign < 0 && !is_system && !(file in precompiled) {
  if ($1 == "#pragma" && $3 != "diagnostic") order_matters = 1
  if (/namespace +(::)?(std|testing|absl|c10|c10d|at|torch)([^_a-zA-Z0-9]|$)/) order_matters = 1
}

END {
  for (line in surplus) if (surplus[line]) differs = 1
  for (name in names) if (macros[1, name] != macros[-1, name]) differs = 1
  exit differs
}
