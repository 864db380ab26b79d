# Prints each type, inline variable and inline function whose name two of the given
# headers have in one namespace, and fails if there is any. The linker would
# silently take one of them for both.

FNR == 1 { space = "" }
/^namespace [a-z_:]+ \{$/ { space = $2 }

/^(class|struct|enum|enum class) [A-Za-z0-9]+ .*\{/ { note($2 == "class" ? $3 : $2) }
/^inline constexpr [^(<]* k[A-Za-z0-9]+(\[\])? =/ {
  match($0, / k[A-Za-z0-9]+/)
  note(substr($0, RSTART + 1, RLENGTH - 1))
}

# Elsewhere there are overloads on purpose.
space ~ /internal$/ && /^[A-Za-z][^(=;]*[ &*][A-Z][A-Za-z0-9]*\(/ {
  match($0, /[A-Za-z0-9]+\(/)
  name = substr($0, RSTART, RLENGTH) ")"
  if ($1 == "inline" || (space "::" name) in is_inline) {
    is_inline[space "::" name] = 1
    note(name)
  } else {
    first[space "::" name] = FILENAME
  }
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
