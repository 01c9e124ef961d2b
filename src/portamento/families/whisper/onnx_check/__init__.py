"""Anyone's Whisper graphs: opened, run and accounted for. Nothing here is shared with the builder of ours."""
