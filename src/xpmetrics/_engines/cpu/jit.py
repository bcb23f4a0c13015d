"""Turns LLVM IR into a function that ctypes calls, without the GIL."""

import ctypes
import functools
import itertools
import sys
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from xpmetrics._engines.disk_cache import cached
from xpmetrics._locks import fork_safe_lock

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_CPU, _FEATURES = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
fork_safe_lock(llvm.ffi.lib._lock._lock)  # held in every call into LLVM, freeing a kernel included
_compiling = fork_safe_lock()
_library_numbers = itertools.count()

# Doubles in a vector register, and how many such registers there are.
if "+avx512f" in _FEATURES:
    REGISTER_WIDTH, REGISTERS = 8, 32
elif "+avx" in _FEATURES:
    REGISTER_WIDTH, REGISTERS = 4, 16
else:
    REGISTER_WIDTH, REGISTERS = 2, 32

# LLVM's older linker maps code and constants apart, and aborts the process if a large array comes
# to lie between them. JITLink maps them as one block; without it, offsets must have 64 bits.
_HAS_JIT_LINK = sys.platform != "win32"
# The source is already in vectors. More of either compiles later, and instcombine slows masks down.
_LEVEL, _PASSES = 1, ("sroa", "simplify_cfg")


def _target_machine() -> Any:
    model = "small" if _HAS_JIT_LINK else "large"
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        _CPU, _FEATURES, opt=_LEVEL, reloc="pic", codemodel=model, jit=True
    )


_MACHINE = _target_machine()
_LINKER = llvm.create_lljit_compiler(_target_machine(), use_jit_link=_HAS_JIT_LINK)


def compile_function(source: str, name: str, returns: Any, *parameters: Any) -> Any:
    """Compile a module and return one of its functions, with these ctypes types."""
    recipe = repr((llvmlite.__version__, _MACHINE.triple, _CPU, _FEATURES, _LEVEL, _PASSES, source))
    with _compiling:
        code = cached(recipe, functools.partial(_object_code, source))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        library = builder.export_symbol(name).link(_LINKER, f"xpmetrics{next(_library_numbers)}")
    function = ctypes.CFUNCTYPE(returns, *parameters)(library[name])
    function.library = library  # type: ignore[attr-defined]  # the code is freed with it
    return function


def _object_code(source: str) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = _MACHINE.triple, str(_MACHINE.target_data)
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(
            module, llvm.create_pass_builder(_MACHINE, llvm.create_pipeline_tuning_options())
        )
        return _MACHINE.emit_object(module)  # type: ignore[no-any-return]
