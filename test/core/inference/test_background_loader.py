import gc
import threading
import weakref

from edgeyolo_core.inference import background_loader
from edgeyolo_core.inference.background_loader import BackgroundLoader
from fixtures.waiting import wait_until


def test_replaced_loaders_run_sequentially_and_release_their_detectors(spot_model, monkeypatch):
    create_detector = background_loader.Detector
    references = []
    first_started = threading.Event()
    may_continue = threading.Event()

    def create_detector_after_event(*arguments, **settings):
        detector = create_detector(*arguments, **settings)
        references.append(weakref.ref(detector))
        first_started.set()
        may_continue.wait(30)
        return detector

    def start_loader(replaces):
        return BackgroundLoader(str(spot_model), {"backend": "onnxruntime"}, [(64, 64)], replaces)

    monkeypatch.setattr(background_loader, "Detector", create_detector_after_event)
    gc.disable()
    try:
        loader = start_loader(None)
        assert first_started.wait(30)
        for _ in range(10):
            loader = start_loader(loader)
        may_continue.set()
        wait_until(lambda: loader.is_done)
        with loader.get_detector() as detector:
            assert [reference() for reference in references] == [None, detector]
    finally:
        gc.enable()
