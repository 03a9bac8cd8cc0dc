"""The format in which a buffer is saved, which is called a snapshot.

This is version 3. Every release opens what earlier ones wrote, and `tests/fixtures` holds a
snapshot of each version. Numbers are little-endian, and nothing is pickled.

**A replay buffer** has these parts, in order:

1. The header, of 32 bytes: `REPLAYTF`, the u32 version, the manifest's size as u32, the total size
   as u64, and the manifest's XXH3-64 as u64.
2. The manifest, in JSON: `kind`, the spec, the settings, the counters, the random generator, and
   `schemes`, which is the list of codecs.
3. The cursors, four int64s for each stream: its oldest position, its next position, the start of
   its open episode, and the start of the latest episode whose first row is gone.
4. The spans, an int64 for each stream: its cells in the sampling tables, which fix the order of
   draws.
5. The rows, stream by stream and oldest first. Each has a byte of flags, an int32 frame id for each
   slot, and the small leaves. The id -1 means zeros or an empty string, and -3 means a part of the
   image in the slot before.
6. The priorities, a float64 for each row, if the buffer was prioritized.
7. The frame table, two int32s for each frame id: its payload's size, and its codec. A size of 0
   marks an unused id.
8. The dictionaries, each as its raw reference frames.
9. A checksum of 16 bytes, the XXH3-128 of all before it, for a reader that maps the payloads.
10. The payloads, in order of frame id. A string's is its raw bytes and a zero, and a JPEG's is its
    file.
11. The checksums of regions: a u64 XXH3-64 of the payloads that start within each `region_bytes`
    of them, which the manifest gives.
12. A checksum of 16 bytes, the XXH3-128 of all before it.

A step's key is `position * num_streams + stream`. Reference counts and hashes are not stored.

A codec in `schemes` is either `null`, which means raw at number 0 and otherwise unused, or has its
name as `codec`. One with a dictionary also has `frame_bytes` and `references`, or as `book_of` the
number of an earlier codec whose dictionary it shares. A dictionary with no name is for copy runs.
The modules in `core/codecs/copy_runs/` and `core/codecs/differences/` specify the payloads. A
JPEG's codec is `jpeg-fast` or `jpeg-accurate`, after libjpeg's two integer transforms.

Loading checks every size against the bytes that are left before it fills any memory. It checks
every payload, and decodes and hashes every frame. A JPEG is hashed as it is, and only its header is
checked.

**In a TensorFlow checkpoint** the snapshot is cut into 128 equal `PythonState` children, named
`_replay_tf_snapshot/0` to `127`. Each starts with a 16-byte id of the save, its own number as u32,
and the total size as u64.

**A checkpoint of a buffer with a directory** has `directory` and `pages` in its manifest. Each page
has its `bytes` and, if it is sealed, its `file` and that file's XXH3-128 as `checksum`. In place of
the payloads and their checksums come two int32s for each frame id, its page and its offset, and
then the bytes of the pages that have no file. The buffer also has a child with no value, whose
registered saver is `replay_tf.path`. The directory holds:

- `replay_tf-ID-ID.page`: a page's payloads and 128 zeros. Its name ends in `.unsaved.page` while no
  record lists it.
- `replay_tf-ID.save`: a checkpoint's record, in JSON. It has its `number`, its `files`, its
  `place`, and the XXH3-128 of the checkpoint's `.index` as `checksum`. `core/frames/disk/saves.py`
  has the fields.
- `replay_tf-ID.keep`: a note to the user. The record with the same ID has the number -1, lists the
  pages of unknown checkpoints, and goes once the note is deleted.

**Other kinds:**

- A `FrameBuffer` is one `PythonState`, with int64 reference counts and sizes in place of cursors
  and rows.
- A `RayReplayBuffer`'s body is its shards' snapshots, end to end. From version 3 its manifest has
  the counts of batches, of samples and of the rate limiter. Each shard's has `runs`, which says
  where its keys jumped after a death.
- A `Mixture` has its buffers as children, and a `PythonState` with its count of batches as u64.

**A Reverb server**, of the kind `Reverb server`, has its tables' counts in the manifest. In place
of cursors, spans, rows and priorities, its body has:

1. The forms, in JSON: the specs of the steps, and each form of item. A form has its spec's number,
   and for each array a leaf, the steps left out at either end, and any indices.
2. The writers' steps, three int32s for each writer: its last step, the length and the spec. They
   are released after loading.
3. The items. Each cell of each table has int64 times of creation and of update (0 if it is held
   up), a float64 priority, and five int32s: its last step, its length (0 if it is vacant), its
   form, the times that it was sampled, and one that is ignored.

Its steps are raw payloads among the frames. Each has an int64 time, three int32s (the id of the
step before, the spec and the number of slots), and a row.

**Version 2** lacks `region_bytes`, the checksum before the payloads and those of the regions, the
counter `steps_before_key_reset`, and the `fields` of a Reverb table's signature. Its directory has
one `.saves` file with no paths, so its pages get a `.keep` note when it is opened.

**Version 1** also has one `span` in the manifest in place of the spans, three numbers for each
cursor, and a flag of 16, now ignored, for a discount of 0. It has no images of several slots, no
differences, and no runs from a frame itself. Its colour steps open as the planes that they were
saved as, and sample more slowly than new ones until they are evicted. It has no strings, and its
wide vectors are in the rows. A restore in place shares those. `load` keeps them in the rows, so a
buffer to mix with the loaded one needs "column" in `frames`.
"""
