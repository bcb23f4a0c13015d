"""Compiles CUDA source through cuda.bindings. This needs no device."""

from typing import Any

from cuda.bindings import nvrtc

from xpmetrics._engines.cuda.source import OPTIONS
from xpmetrics._engines.disk_cache import cached


def checked(reply: tuple[Any, ...]) -> Any:
    """cuda.bindings returns a status, then the results."""
    if reply[0]:
        raise RuntimeError(f"CUDA reported {reply[0]!r}")
    return reply[1] if len(reply) == 2 else reply[1:]


def supported_architectures() -> list[int]:
    return list(checked(nvrtc.nvrtcGetSupportedArchs()))


def cubin(source: str, architecture: int) -> bytes:
    options = [*OPTIONS, f"--gpu-architecture=sm_{architecture}"]
    recipe = "\n".join([f"NVRTC {checked(nvrtc.nvrtcVersion())}", *options, source])
    return cached(recipe, lambda: compile_source(source, options)[0])


def compile_source(source: str, options: list[str]) -> tuple[bytes, str]:
    """Return the machine code and the compiler's log."""
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"xpmetrics.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code), log.decode()
