"""Pages as files: those of a buffer with a `directory`, and those of a saved file that is mapped.

With a directory, the open page is always in memory. When the store closes one, `file_pages.py` puts
it in a queue, and the next add *seals* it, outside the gate and before it changes anything. So a
failed write refuses an add, and never a sample or half an add. Only a long queue, from much
compacting, is sealed at once, as far as that works.

- To seal is to write a file and map it over the page's own address. No table changes, and a batch
  that is being built reads on.
- A file stays while its `PageFile` object lives, or a checkpoint's record lists it. A mapping
  outlives its file's removal, so a reader still needs no more than a reference.
- A checkpoint names the sealed pages and holds the others itself, so frequent saves make no small
  files.
- `tf/path_listener.py` learns a checkpoint's path just before TensorFlow writes it, and
  `retention.py` records it. Nobody says whether the write succeeds, so `checkpoint_search.py` looks
  later.
- Each checkpoint has its own record, and a page's name says whether any lists it. So a record that
  is lost, or a backup that is copied over the folder, never makes a needed page look unneeded.
- To ask the system for a batch's payloads takes a call for each. So `mapping.py` probes four in
  every batch, and asks only for the 256 batches after a probe has missed the cache.

For a mapped file, `mapped_file.py` is a `PageAllocator` whose first pages are slices of that file.
The loader reads all that comes before the payloads, verifies it by a checksum there, and stops.
`frames/regions.py` gives each *region*, half a megabyte of payloads, a checksum too.

- Whatever reads payloads first calls `Payloads.check`. For a region that is new, that reads it, and
  checks its checksum and its payloads. An op looks the regions up in a table of flags, and calls
  Python only for a new one.
- Its pages are never compacted, and the file is let go with the last of them.
- Mapped frames get random digests, since real ones would take decoding them. So an equal frame may
  be stored again, and a restore accepts a frame twice.
"""
