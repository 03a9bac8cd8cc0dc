"""One module for each codec, the choice among them, and how compressed frames travel.

zstd alone takes longer to decode an Atari frame than an uncompressed buffer takes to gather one. So
`codec="auto"` (`auto.py`) prefers two compiled codecs of our own, `copy_runs/` and `differences/`.
They share a dictionary of up to 128 raw reference frames. An image with few distinct values first
gets one of the `palettes/`, and those codecs then compress its one-byte codes.

To add a codec, write a class that extends `Codec`, in a new file here.
`tests/core/codecs/test_new_codec.py` is a whole example.

1. Give it a `name`, which snapshots keep for good, and `compress`, or `encode` to write in place.
2. Give it `decompress`, or a compiled method `decode`, which runs without the GIL.
   `core/jit/__init__.py` has the rules for such methods. With `decode` it also needs `is_sound`,
   which checks every payload that comes from a file or an actor.
3. An instance can now be passed as `codec=`, and its frames are saved and sent like any others.
   List it in `choice.py` for its name to be accepted.
4. Teach `auto.py` when "auto" should choose it. Only that module writes dictionaries, so a codec
   that needs one is always chosen there.
"""
