# Prints the #include lines of a source file that only comments precede.

{
  sub(/\r$/, "")
  if (NR == 1) sub(/^\357\273\277/, "")  # A byte order mark.
  if (/\\$/) exit
  if (in_comment && !sub(/^([^*]|\*+[^*\/])*\*+\//, "")) next
  while (sub(/^[ \t]*\/\*([^*]|\*+[^*\/])*\*+\//, "")) {}
  in_comment = /^[ \t]*\/\*/
  if (in_comment || /^[ \t]*(\/\/|$)/) next
  if (!match($0, /^[ \t]*#[ \t]*include[ \t]*(<[^>]*>|"[^"]*")/)) exit
  print substr($0, 1, RLENGTH)
  if (substr($0, RLENGTH + 1) !~ /^[ \t]*(\/\/|$)/) exit
}
