"""ACE-Step: a diffusion transformer, a DCAE and a vocoder, released as three folders."""
