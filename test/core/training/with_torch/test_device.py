import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.training import device
from edgeyolo_core.training.device import select_autocast_dtype


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "float16"), ((8, 0), "bfloat16"), ((9, 0), "bfloat16")])
def test_gpu_uses_bfloat16_from_capability_8(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_autocast_dtype(torch.device("cuda", 0)) == getattr(torch, expected)


@pytest.mark.parametrize(
    ("torch_capability", "flags", "expected"),
    [
        ("AVX2", "avx2 fma", None),
        ("AVX512", "avx2 avx512f avx512_vnni", None),
        ("AVX512", "avx2 avx512f avx512_bf16", torch.bfloat16),
        ("AVX2", "avx2 avx512f avx512_bf16", None),
    ],
)
def test_cpu_uses_bfloat16_only_with_native_instructions(monkeypatch, tmp_path, torch_capability, flags, expected):
    cpu_info = tmp_path / "cpuinfo"
    cpu_info.write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(device, "_CPU_INFO", cpu_info)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: torch_capability)
    assert select_autocast_dtype(torch.device("cpu")) == expected
