//! The few calls of the CUDA runtime that farcall makes. They are looked up in the process, where torch has loaded
//! them, so farcall needs no CUDA to build or to run.
//!
//! Each call concerns the calling thread's current device.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

/// An address in the space that the host and its GPUs share. CUDA checks each one that it is given.
pub type Address = usize;

/// A `cudaStream_t`. Zero is the device's default stream.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Stream(pub usize);

/// A `cudaIpcMemHandle_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle(pub [[u8; 32]; 2]);

type Status = c_int;
type Event = *mut c_void;

const OUT_OF_MEMORY: Status = 2;
const NOT_READY: Status = 600;
const COPY_BY_ADDRESS: c_int = 4;
const NON_BLOCKING: c_uint = 1;
const WITHOUT_TIMING: c_uint = 2;
const ENABLE_PEER_ACCESS: c_uint = 1;

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($parameter:ty),*) -> $result:ty;)*) => {
        pub struct Runtime {
            $($field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Runtime {
            fn find() -> Option<Self> {
                // SAFETY: each signature is the one that `cuda_runtime_api.h` gives its symbol.
                Some(Self { $($field: unsafe {
                    std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($parameter),*) -> $result>(find($symbol)?)
                },)* })
            }
        }
    };
}

functions! {
    get_last_error = c"cudaGetLastError"() -> Status;
    get_error_string = c"cudaGetErrorString"(Status) -> *const c_char;
    get_device = c"cudaGetDevice"(*mut c_int) -> Status;
    set_device = c"cudaSetDevice"(c_int) -> Status;
    malloc = c"cudaMalloc"(*mut Address, usize) -> Status;
    free = c"cudaFree"(Address) -> Status;
    get_handle = c"cudaIpcGetMemHandle"(*mut Handle, Address) -> Status;
    open_handle = c"cudaIpcOpenMemHandle"(*mut Address, Handle, c_uint) -> Status;
    close_handle = c"cudaIpcCloseMemHandle"(Address) -> Status;
    copy = c"cudaMemcpyAsync"(Address, Address, usize, c_int, Stream) -> Status;
    get_priority_range = c"cudaDeviceGetStreamPriorityRange"(*mut c_int, *mut c_int) -> Status;
    create_stream = c"cudaStreamCreateWithPriority"(*mut Stream, c_uint, c_int) -> Status;
    synchronize_stream = c"cudaStreamSynchronize"(Stream) -> Status;
    create_event = c"cudaEventCreateWithFlags"(*mut Event, c_uint) -> Status;
    record_event = c"cudaEventRecord"(Event, Stream) -> Status;
    query_event = c"cudaEventQuery"(Event) -> Status;
    destroy_event = c"cudaEventDestroy"(Event) -> Status;
}

fn find(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name ends in a zero.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }).filter(|found| !found.is_null())
}

impl Runtime {
    pub fn get() -> io::Result<&'static Self> {
        static RUNTIME: OnceLock<Option<Runtime>> = OnceLock::new();
        let runtime = RUNTIME.get_or_init(Self::find).as_ref();
        runtime.ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "this process has no CUDA runtime"))
    }

    /// CUDA keeps a thread's last error, and torch would take it for that of its next kernel.
    fn forget_error(&self) {
        // SAFETY: it has no precondition.
        unsafe { (self.get_last_error)() };
    }

    fn check(&self, action: &str, status: Status) -> io::Result<()> {
        if status == 0 {
            return Ok(());
        }
        self.forget_error();
        // SAFETY: CUDA gives a static string for any number.
        let text = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        let kind = if status == OUT_OF_MEMORY { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other };
        Err(io::Error::new(kind, format!("CUDA cannot {action}: {text}")))
    }

    pub fn is_current(&self, device: u16) -> io::Result<bool> {
        let mut current = 0;
        // SAFETY: it writes one integer.
        self.check("name the current device", unsafe { (self.get_device)(&mut current) })?;
        Ok(current == c_int::from(device))
    }

    pub fn make_current(&self, device: u16) -> io::Result<()> {
        // SAFETY: it has no precondition.
        self.check("use the device", unsafe { (self.set_device)(device.into()) })
    }

    pub fn allocate(&self, size: u64) -> io::Result<Address> {
        let mut address = 0;
        // SAFETY: it writes one pointer.
        self.check("allocate a buffer", unsafe { (self.malloc)(&mut address, size as usize) })?;
        Ok(address)
    }

    /// Waits for all the work on the device.
    ///
    /// # Safety
    ///
    /// `address` came from [`allocate`](Self::allocate), and is not used again.
    pub unsafe fn free(&self, address: Address) -> io::Result<()> {
        // SAFETY: as the caller promises.
        self.check("free a buffer", unsafe { (self.free)(address) })
    }

    pub fn share(&self, address: Address) -> io::Result<Handle> {
        let mut handle = Handle(Default::default());
        // SAFETY: it writes one handle.
        self.check("share a buffer", unsafe { (self.get_handle)(&mut handle, address) })?;
        Ok(handle)
    }

    pub fn open(&self, handle: Handle) -> io::Result<Address> {
        let mut address = 0;
        // SAFETY: it writes one pointer, and refuses a handle that it does not know.
        self.check("open another worker's buffer", unsafe {
            (self.open_handle)(&mut address, handle, ENABLE_PEER_ACCESS)
        })?;
        Ok(address)
    }

    /// # Safety
    ///
    /// `address` came from [`open`](Self::open), no copy from it is queued, and it is not used again.
    pub unsafe fn close(&self, address: Address) -> io::Result<()> {
        // SAFETY: as the caller promises.
        self.check("close another worker's buffer", unsafe { (self.close_handle)(address) })
    }

    /// Queues a copy. Host memory that is not pinned has been read, or written, when this returns.
    ///
    /// # Safety
    ///
    /// Both ranges stay mapped until `stream` has made the copy, and `stream` belongs to the current device.
    pub unsafe fn copy(&self, to: Address, from: Address, size: u64, stream: Stream) -> io::Result<()> {
        // SAFETY: as the caller promises.
        self.check("copy a tensor", unsafe { (self.copy)(to, from, size as usize, COPY_BY_ADDRESS, stream) })
    }

    /// A stream that does not wait for the default one, and whose work goes first. It is never destroyed.
    pub fn new_stream(&self) -> io::Result<Stream> {
        let (mut least, mut greatest, mut stream) = (0, 0, Stream(0));
        // SAFETY: it writes two integers.
        self.check("make a stream", unsafe { (self.get_priority_range)(&mut least, &mut greatest) })?;
        // SAFETY: it writes one stream.
        self.check("make a stream", unsafe { (self.create_stream)(&mut stream, NON_BLOCKING, greatest) })?;
        Ok(stream)
    }

    /// Waits for `stream`, with no limit.
    ///
    /// # Safety
    ///
    /// `stream` exists.
    pub unsafe fn synchronize(&self, stream: Stream) -> io::Result<()> {
        // SAFETY: as the caller promises.
        self.check("wait for a stream", unsafe { (self.synchronize_stream)(stream) })
    }

    /// Waits for the work that is on `stream` now, within the limits of [`farcall_link::channel::wait_until`].
    ///
    /// # Safety
    ///
    /// `stream` belongs to the current device.
    pub unsafe fn await_stream(&self, stream: Stream) -> io::Result<()> {
        let mut event = std::ptr::null_mut();
        // SAFETY: it writes one event.
        self.check("make an event", unsafe { (self.create_event)(&mut event, WITHOUT_TIMING) })?;
        // SAFETY: the event exists until below.
        let is_reached = || match unsafe { (self.query_event)(event) } {
            NOT_READY => {
                self.forget_error();
                Ok(false)
            }
            status => self.check("finish the work on a stream", status).map(|()| true),
        };
        // SAFETY: the event and the stream belong to the current device.
        let recorded = self.check("record an event", unsafe { (self.record_event)(event, stream) });
        let outcome = recorded.and_then(|()| farcall_link::channel::wait_until(is_reached));
        // SAFETY: an event may be destroyed before it is reached.
        let destroyed = self.check("destroy an event", unsafe { (self.destroy_event)(event) });
        outcome.and(destroyed)
    }
}
