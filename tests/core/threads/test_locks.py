"""The locks that a forked child inherits."""

import os

import pytest

from tests.helpers import run_python


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_listener_in_a_forked_child_can_take_a_lock_that_another_thread_held():
    code = """
        import os, threading
        from replay_tf.core.threads import locks

        class Listener:
            def forget_other_threads(self):
                self.has_lock = lock.acquire(timeout=1)

        lock, listener, is_held = locks.new_lock(), Listener(), threading.Event()
        locks.tell_of_forks(listener)

        def hold():
            lock.acquire()
            is_held.set()
            threading.Event().wait()

        threading.Thread(target=hold, daemon=True).start()
        is_held.wait()
        if not os.fork():
            print(listener.has_lock, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "True\n"
