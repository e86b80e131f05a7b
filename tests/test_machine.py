import resource

from lightning_dpx.machine import with_room_for_frames


def test_no_call_maps_memory_for_its_frame_at_any_depth():
    def descend(depth):
        return descend(depth - 1) if depth else [descend_once() for _ in range(100)]

    def descend_once():
        pass

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for depth in range(500):
            descend(depth)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert with_room_for_frames(page_faults) < 100  # Python 3.11 has over a thousand without.
