"""The frame store: each distinct frame once, with its index and its pages.

`frame_store.py` finds a frame by its hash, and counts the rows that use it. Its compressed bytes,
the payload, are appended to a page and never overwritten. So a reader or a snapshot needs no more
than a reference to the page. Evicted frames leave dead space, and once that is over 4% of the live
bytes, the survivors of the worst pages are moved. The index takes about 50 bytes a frame.

The store gets its pages from a `PageAllocator` (`pages.py`), and knows no more of files than that a
page may have one. `disk/` has the allocators that use files.
"""
