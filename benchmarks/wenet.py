"""Memory of a full-size WeNet port, and of a long stream."""

from benchmarks.harness import call, goal, measure, portamento, scratch
from testbed.conformer import long_speech, make

if __name__ == "__main__":
    with scratch() as folder:
        call(make, folder / "2021", "2021")
        ours = portamento("convert", folder / "2021", folder / "paddle", "--to", "paddle", "--no-verify")
        peer = measure("-c", f"import torch; torch.load({str(folder / '2021/final.pt')!r})")
        print(f"convert --to paddle --no-verify {ours}\ntorch.load alone                {peer}")
        goal("peak MiB", ours.peak_mib, at_most=400)
        call(make, folder / "u2pp", "u2pp")
        peaks = []
        for minutes in (1, 10):
            call(long_speech, folder / "speech.wav", minutes)
            used = portamento(
                "transcribe", folder / "u2pp", folder / "speech.wav", "--chunk-size", 16, "--left-chunks", 4
            )
            peaks.append(used.peak_mib)
            print(f"a stream of {minutes:2} min {used}")
        goal("peak at 10 minutes over that at 1", peaks[1] / peaks[0], at_most=1.1)
