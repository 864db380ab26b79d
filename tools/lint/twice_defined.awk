# Prints each type and inline variable that two of the given headers define in
# one namespace, and fails if there is any. The linker would silently take one
# of them for both.

FNR == 1 { space = "" }
/^namespace [a-z_:]+ \{$/ { space = $2 }

/^(class|struct|enum|enum class) [A-Za-z0-9]+ .*\{/ { note($2 == "class" ? $3 : $2) }
/^inline constexpr [^(<]* k[A-Za-z0-9]+(\[\])? =/ {
  match($0, / k[A-Za-z0-9]+/)
  note(substr($0, RSTART + 1, RLENGTH - 1))
}

function note(name) {
  name = space "::" name
  if (name in first && first[name] != FILENAME) {
    print FILENAME ":" FNR ": " name " is also defined in " first[name]
    failed = 1
  }
  first[name] = FILENAME
}

END { exit failed }
