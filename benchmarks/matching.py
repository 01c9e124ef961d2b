"""`match` on an MMS aligner of the true size, beside `convert --no-verify`, which knows the answer."""

import json

from benchmarks.harness import call, goal, portamento, scratch
from benchmarks.mms import make

if __name__ == "__main__":
    with scratch() as folder:
        source = folder / "mms.pt"
        call(make, source)
        for target, status in (("transformers", 0), ("flax", 1)):  # Flax has a mask embedding that has no source
            known = portamento("convert", source, folder / target, "--to", target, "--no-verify")
            found = portamento(
                "match", source, folder / target, "-o", folder / f"{target}.yaml", "--json", status=status
            )
            result = json.loads(found.output)
            print(f"to {target}: {result['matched']} tensors in {result['rules']} rules, unfilled {result['unfilled']}")
            print(f"  convert {known}\n  match   {found}\n  ratio {found.wall / known.wall:.1f}")
            goal("match, seconds", found.wall, at_most=60)
            source = folder / target
