//! Times one case between this process and a server that it starts, and prints the median and the 99th
//! percentile in microseconds. `python -m benchmarks rust` runs it.
//!
//! ```text
//! farcall-benchmark farcall|tonic-single|tonic-multi  local|tcp  call|swap_1MiB
//! ```

mod on_farcall;
mod on_tonic;

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use farcall::BoxError;

const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
enum Case {
    Call,
    Swap,
}

/// What each end of a swap sends.
fn payload() -> Vec<u8> {
    vec![1; 1 << 20]
}

/// Reads every page, so that no transfer can be skipped or put off.
fn check(bytes: &[u8]) {
    assert!(bytes.len() == 1 << 20 && bytes.iter().step_by(4096).all(|byte| *byte == 1));
}

/// Times the steps of a loop, which may be asynchronous.
struct Stopwatch {
    began: Instant,
    last: Instant,
    laps: Vec<Duration>,
}

impl Stopwatch {
    fn start() -> Self {
        let now = Instant::now();
        Self { began: now, last: now, laps: Vec::with_capacity(1 << 22) }
    }

    /// Ends a step, and says whether to take another.
    fn lap(&mut self) -> bool {
        let now = Instant::now();
        if self.last - self.began > WARM_UP {
            self.laps.push(now - self.last);
        }
        self.last = now;
        self.laps.is_empty() || now - self.began < WARM_UP + MEASURED
    }
}

fn measure(side: &str, link: &str, case: Case) -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let mut command = Command::new(env::current_exe()?);
    command.args([side, link, "serve"]).arg(folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = command.spawn()?;
    let address = BufReader::new(server.stdout.take().unwrap()).lines().next().ok_or("the server failed")??;
    let mut laps = match side {
        "farcall" => on_farcall::measure(link == "tcp", &address, case),
        _ => on_tonic::measure(side == "tonic-multi", address, case),
    }?
    .laps;
    server.wait()?;
    laps.sort_unstable();
    let percentile = |rank: usize| laps[laps.len() * rank / 100].as_secs_f64() * 1e6;
    println!("{:.2} {:.2}", percentile(50), percentile(99));
    Ok(())
}

/// Prints its address, and serves until its input is closed.
fn serve(side: &str, link: &str, folder: &Path) -> Result<(), BoxError> {
    thread::spawn(|| {
        let _ = io::stdin().read_line(&mut String::new());
        process::exit(0);
    });
    match side {
        "farcall" => on_farcall::serve(link == "tcp", folder),
        _ => on_tonic::serve(side == "tonic-multi", link == "tcp", folder),
    }
}

fn main() -> Result<(), BoxError> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let usage = "usage: farcall-benchmark farcall|tonic-single|tonic-multi local|tcp call|swap_1MiB";
    let [side @ ("farcall" | "tonic-single" | "tonic-multi"), link @ ("local" | "tcp"), ref task @ ..] = arguments[..]
    else {
        return Err(usage.into());
    };
    match task {
        ["call"] => measure(side, link, Case::Call),
        ["swap_1MiB"] => measure(side, link, Case::Swap),
        ["serve", folder] => serve(side, link, Path::new(folder)),
        _ => Err(usage.into()),
    }
}
