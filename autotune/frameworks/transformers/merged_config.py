"""TRL's parser takes one --config, so launch.sh merges the export's file into the user's own."""

MERGE_CONFIGS = """\
# TRL reads one --config. If it is given yours and {name}, it gets a merged copy.
words=("$@") tuned="" yours=""
for ((i = 1; i < $#; i++)); do
  [ "${{words[i - 1]}}" = --config ] || continue
  if [ "${{words[i]}}" -ef "$here/{name}" ]; then tuned=$i; else yours=$i; fi
done
if [ -n "$tuned" ] && [ -n "$yours" ]; then
  merged=$(mktemp)
  python3 -c 'import sys, yaml
yours, tuned = (yaml.safe_load(open(path, "rb")) or {{}} for path in sys.argv[1:])
print(yaml.safe_dump({{**yours, **tuned}}))' "${{words[yours]}}" "${{words[tuned]}}" >"$merged"
  words[yours]=$merged
  set -- "${{words[@]:0:tuned - 1}}" "${{words[@]:tuned + 1}}"
fi"""


def merging_configs(name: str) -> str:
    """Return the shell code that lays the export's file of this name over the user's."""
    return MERGE_CONFIGS.format(name=name)
