"""All that the native module calls in Python."""

import asyncio
import contextvars
import pickle
import warnings
from types import CoroutineType, FunctionType, SimpleNamespace

import torch

from farcall import _native, _streams
from farcall.autograd._graph import ContextState, Recorder, attach
from farcall.autograd._pass import Share
from farcall.autograd._reentry import watch_engine
from farcall.autograd._replicas import watch_data_parallel
from farcall.rpc import _handlers, _rref, _thread_state, functions
from farcall.rpc._errors import CallCancelledError, NoMemoryError, WorkerLostError, no_memory_error
from farcall.serialization import _blocks, _exceptions, _pickling, _tensors

__all__ = ["connect"]


def _table_stand_in(index: int) -> None:
    """What a message's tensors and references are pickled as calls of. The receiver puts its own table in its place."""


def connect() -> None:
    """Called before an agent starts."""
    if _native.IS_DEBUG_BUILD:
        warnings.warn("farcall was built without optimization, and is many times slower", RuntimeWarning, stacklevel=2)
    watch_data_parallel()
    watch_engine()
    _native.connect(
        SimpleNamespace(
            tensor_type=torch.Tensor,
            plain_dtypes=_tensors.PLAIN_DTYPES,
            strided=torch.strided,
            to_dlpack=torch._C._to_dlpack,
            from_dlpack=torch._C._from_dlpack,
            reduce_tensor=_tensors.reduce_tensor,
            locate_tensor=_blocks.locate_tensor,
            device_block=_blocks.device_block,
            view_block=_blocks.view_block,
            is_inference_mode=torch.is_inference_mode_enabled,
            inference_mode=torch.inference_mode,
            cuda_globals=vars(torch.cuda),
            device_guard=torch.cuda.device,
            allocate_block=_streams.allocate_block,
            copy_block=_blocks.copy_block,
            arrived=_streams.Arrived,
            made=_streams.Made,
            has_strayed=_streams.has_strayed,
            carry_streams=_streams.carry,
            running_loop=asyncio._get_running_loop,
            new_pickler=_pickling.new_pickler,
            loads=pickle.loads,
            reducers=_pickling.REDUCERS,
            table=_table_stand_in,
            first_memo={id(_table_stand_in): (0, _table_stand_in)},
            function_type=FunctionType,
            reference_type=_rref.PyRRef,
            wrap_reference=_rref.wrap,
            exposed=functions._EXPOSED,
            coroutine_type=CoroutineType,
            new_variables=contextvars.Context,
            answer_later=_handlers.answer_later,
            cancel_handler=_handlers.cancel_handler,
            is_grad_enabled=torch.is_grad_enabled,
            set_grad_enabled=torch._C._set_grad_enabled,
            thread_state_probes=_thread_state.PROBES,
            clean_thread=_thread_state.clean,
            profiler_globals=vars(torch.autograd.profiler),
            profiler_range=torch._C._profiler._RecordFunctionFast,
            describe_error=_exceptions.describe,
            remote_error=_exceptions.rebuild,
            unpickling_error=_exceptions.explain_unpickling,
            lost_error=WorkerLostError,
            cancelled_error=CallCancelledError,
            memory_error_type=NoMemoryError,
            memory_error=no_memory_error,
            is_shortage=_exceptions.is_shortage,
            context_state=ContextState,
            recorder=Recorder,
            attach=attach,
            graph=Share,
        )
    )
