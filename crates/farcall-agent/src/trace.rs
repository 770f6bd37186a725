//! Records when calls begin and end, for `farcall run --trace`.
//!
//! Every process appends to the file that `FARCALL_TRACE` names, one line in one write for each event. Nothing
//! is buffered, so a worker that is killed loses nothing, and a call that never ends still has its beginning.
//!
//! ```text
//! STEP[-DETAIL] NANOSECONDS PID WORKER CALLER'S-INCARNATION CALL-NUMBER PEER [FUNCTION]
//! ```

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, process};

use farcall_proto::envelope::Op;

use crate::local::Local;
use crate::net::Peer;

/// Events that one process records. Each call makes two on either end.
const MOST_EVENTS: u64 = 1_000_000;
/// Characters kept of a function's name.
const LONGEST_NAME: usize = 200;

static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = env::var_os("FARCALL_TRACE").filter(|path| !path.is_empty())?;
    let opened = File::options().append(true).open(&path);
    opened.inspect_err(|error| tracing::warn!("cannot record calls in FARCALL_TRACE {path:?}: {error}")).ok()
});
static EVENTS: AtomicU64 = AtomicU64::new(0);

/// What happened to a call.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    /// The caller sends the request for this function.
    Call(&'a Op, &'a str),
    /// The callee starts on it.
    Serve(&'a Op, &'a str),
    /// The callee sends an item of its stream.
    Item,
    /// The callee answers.
    Answer { failed: bool },
    /// The caller has the answer, or has given up.
    End { failed: bool },
}

#[inline]
pub(crate) fn trace(local: &Local, step: Step<'_>, peer: &Peer, call: u64) {
    if let Some(file) = &*FILE {
        record(local, file, step, peer, call);
    }
}

#[cold]
fn record(local: &Local, mut file: &File, step: Step<'_>, peer: &Peer, call: u64) {
    let (name, earlier) = (local.name(), EVENTS.fetch_add(1, Relaxed));
    if earlier >= MOST_EVENTS {
        if earlier == MOST_EVENTS {
            tracing::warn!("{name} has traced {MOST_EVENTS} events, and traces no more");
        }
        return;
    }
    let outcome = |failed| if failed { "-failed" } else { "" };
    let (word, detail, caller, function) = match step {
        Step::Call(op, function) => ("call", kind_of(op), local.id(), function),
        Step::Serve(op, function) => ("serve", kind_of(op), peer.id, function),
        Step::Item => ("item", "", peer.id, ""),
        Step::Answer { failed } => ("answer", outcome(failed), peer.id, ""),
        Step::End { failed } => ("end", outcome(failed), local.id(), ""),
    };
    let function: String = function.chars().take(LONGEST_NAME).map(|c| if c == '\n' { ' ' } else { c }).collect();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let (pid, caller, peer) = (process::id(), caller.incarnation, peer.name());
    let line = format!("{word}{detail} {now} {pid} {name} {caller} {call} {peer} {function}\n");
    if let Err(error) = file.write_all(line.as_bytes()) {
        EVENTS.store(MOST_EVENTS + 1, Relaxed);
        tracing::warn!("{name} traces no more: {error}");
    }
}

fn kind_of(op: &Op) -> &'static str {
    match op {
        Op::Construct(_) => "-constructor",
        _ if op.streams() => "-stream",
        _ if op.takes_turn() => "-actor",
        _ => "",
    }
}
