"""Audio and video files. FFmpeg decodes them, and skips what it can't use, so their framing is checked first."""
