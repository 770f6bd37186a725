"""The functions and types that the native module is given. It also calls methods of their objects, by name."""

import asyncio
import contextvars
import copyreg
import warnings
from functools import partial
from types import CoroutineType, FunctionType, MethodType, SimpleNamespace

import torch

from farcall import _native
from farcall._base import cuda_streams, errors, thread_state
from farcall._base.unrecorded import Unrecorded, is_computed
from farcall._calling import references
from farcall._serving import actors, frame_readers, generators, handlers
from farcall._serving.event_loop import wake_event_loop
from farcall._serving.exposed import EXPOSED
from farcall._serving.stacks import stacks
from farcall._torch import cuda, profiler
from farcall._torch.tensors import IS_WITHOUT_TANGENTS, from_dlpack
from farcall.autograd._aliases import find_aliases, join_aliases
from farcall.autograd._carrying import adopt_autocast, before_request, carry_modes
from farcall.autograd._graph import ContextState, attach
from farcall.autograd._neighbours import note_shared_memory
from farcall.autograd._pass import Share
from farcall.autograd._patches import prepare
from farcall.autograd._recorder import Recorder
from farcall.channels._adapters import PlainAdapter
from farcall.channels._staged import StagedChannel
from farcall.serialization import _blocks, _exceptions, _importing, _main, _packed, _pickling, _tensors
from farcall.serialization._by_value import BY_VALUE_MODULES
from farcall.serialization._exception_fields import reduce_exception
from farcall.serialization._moves import guard_moves

__all__ = ["connect"]


def _table_stand_in(index: int) -> None:
    """What a message's tensors and references are pickled as calls of. The receiver puts its own table in its place."""


def connect() -> None:
    """Called before an agent starts."""
    if _native.IS_DEBUG_BUILD:
        warnings.warn("farcall was built without optimization, and is many times slower", RuntimeWarning, stacklevel=2)
    guard_moves()
    _native.connect(
        SimpleNamespace(
            tensor_type=torch.Tensor,
            plain_dtypes=_tensors.PLAIN_DTYPES,
            float8_codes=_packed.FLOAT8_CODES,
            float8_dtypes=_packed.FLOAT8_DTYPES,
            simplify=_packed.simplify,
            strided=torch.strided,
            to_dlpack=torch.to_dlpack,
            from_dlpack=from_dlpack,
            reduce_tensor=_tensors.reduce_tensor,
            reduce_shared=_tensors.reduce_shared,
            locate_tensor=_blocks.locate_tensor,
            device_block=_blocks.device_block,
            view_block=_blocks.view_block,
            is_inference_mode=torch.is_inference_mode_enabled,
            inference_mode=torch.inference_mode,
            has_cuda_started=cuda.HAS_STARTED,
            device_guard=torch.cuda.device,
            allocate_block=cuda_streams.allocate_block,
            copy_block=_blocks.copy_block,
            complete_block=cuda_streams.completed,
            download_block=partial(PlainAdapter(StagedChannel()).send, target="cpu"),
            arrived=cuda_streams.Arrived,
            made=cuda_streams.Made,
            has_strayed=cuda_streams.has_strayed,
            carry_streams=cuda_streams.carry,
            running_loop=asyncio._get_running_loop,
            new_pickler=_pickling.new_pickler,
            unpickler=_importing.MessageUnpickler,
            import_module=_importing.import_in_turn,
            importing=_importing.IMPORTING,
            reduce_exception=reduce_exception,
            reducers=_pickling.REDUCERS,
            dispatch_table=copyreg.dispatch_table,
            pickling_methods=_pickling.PICKLING_METHODS,
            simple_object_size=_pickling.SIMPLE_OBJECT_SIZE,
            table=_table_stand_in,
            first_memo={id(_table_stand_in): (0, _table_stand_in)},
            function_type=FunctionType,
            cached_function_type=_main.CachedFunction,
            by_value_modules=BY_VALUE_MODULES,
            first_definitions=_main.FIRST_DEFINITIONS,
            reference_type=references.PyRRef,
            wrap_reference=references.wrap,
            exposed=EXPOSED,
            coroutine_type=CoroutineType,
            method_type=MethodType,
            is_async=handlers.is_async,
            frame_readers=frame_readers.FRAME_READERS,
            call_in_frame=frame_readers.call_in_frame,
            set_up_thread_pools=torch.init_num_threads,
            new_variables=contextvars.Context,
            answer_later=handlers.answer_later,
            cancel_handler=handlers.cancel_handler,
            wake_event_loop=wake_event_loop,
            iterator_of=generators.iterator_of,
            next=next,
            close_iterator=generators.close_iterator,
            stream_later=generators.stream_later,
            construct=actors.construct,
            current_turn=actors.current_turn,
            is_grad_enabled=torch.is_grad_enabled,
            set_grad_enabled=torch.set_grad_enabled,
            thread_state_probes=thread_state.PROBES,
            clean_thread=thread_state.clean,
            set_state_aside=thread_state.set_aside,
            is_in_autocast_block=thread_state.is_in_autocast_block,
            carry_modes=carry_modes,
            do_nothing=lambda: None,
            stacks=stacks,
            is_profiling=profiler.IS_RUNNING,
            profiler_range=profiler.Range,
            describe_error=_exceptions.describe,
            remote_error=_exceptions.rebuild,
            unpickling_error=_exceptions.explain_unpickling,
            lost_error=errors.WorkerLostError,
            failed_error=errors.CallFailedError,
            timeout_error=errors.CallTimeoutError,
            cancelled_error=errors.CallCancelledError,
            memory_error_type=errors.NoMemoryError,
            memory_error=errors.no_memory_error,
            is_shortage=_exceptions.is_shortage,
            prepare_autograd=prepare,
            context_state=ContextState,
            recorder=Recorder,
            attach=attach,
            graph=Share,
            before_request=before_request,
            adopt_autocast=adopt_autocast,
            is_computed=is_computed,
            find_aliases=find_aliases,
            note_shared_memory=note_shared_memory,
            join_aliases=join_aliases,
            unrecorded=Unrecorded,
            is_without_tangents=IS_WITHOUT_TANGENTS,
            refuse_transformed=_tensors.refuse_transformed,
            refuse_tangents=_tensors.refuse_tangents,
        )
    )
