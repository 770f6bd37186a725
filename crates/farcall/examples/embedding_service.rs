//! An embedding table inside tokio that can be drained and replaced. `examples/rust_service.py` drives it.
//!
//! ```text
//! embedding_service LOG
//! ```
//!
//! It replays the file `LOG`, joins the dynamic group at `MASTER_ADDR` as the worker `table`, and serves until SIGTERM.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use farcall::backend::Native;
use farcall::ndarray::{Array2, ArrayView1, Axis, Ix1, Ix2};
use farcall::{Failure, Tensor, Worker};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

const ROWS: usize = 1024;
const WIDTH: usize = 16;
/// A row's index, and what is added to that row.
const RECORD: usize = 8 + 4 * WIDTH;
const GRACE: Duration = Duration::from_secs(20);

struct Table {
    weights: Array2<f32>,
    /// Flushed when the table is dropped, which it has been when `leave` returns. A service that must also outlive a
    /// crash would sync it before each answer.
    log: BufWriter<File>,
}

impl Table {
    fn open(path: &str) -> anyhow::Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        let (mut records, mut weights) = (Vec::new(), Array2::zeros((ROWS, WIDTH)));
        file.read_to_end(&mut records)?;
        anyhow::ensure!(records.len() % RECORD == 0, "it ends within a record");
        for record in records.chunks(RECORD) {
            let (row, delta) = record.split_at(8);
            let row = check_row(i64::from_ne_bytes(row.try_into()?))?;
            weights.row_mut(row).scaled_add(1.0, &ArrayView1::from(&bytemuck::pod_collect_to_vec::<_, f32>(delta)));
        }
        Ok(Self { weights, log: BufWriter::new(file) })
    }

    /// Adds each of `deltas` to its row. Nothing changes unless all of them fit.
    fn update(&mut self, rows: &Tensor, deltas: &Tensor) -> anyhow::Result<()> {
        let (rows, deltas) = (check_rows(rows)?, deltas.view::<f32>()?.into_dimensionality::<Ix2>()?);
        anyhow::ensure!(deltas.dim() == (rows.len(), WIDTH), "the deltas must be {} by {WIDTH}", rows.len());
        for (row, delta) in rows.into_iter().zip(deltas.rows()) {
            self.log.write_all(&(row as i64).to_ne_bytes())?;
            self.log.write_all(bytemuck::cast_slice(&delta.to_vec()))?;
            self.weights.row_mut(row).scaled_add(1.0, &delta);
        }
        Ok(())
    }

    fn look_up(&self, rows: &Tensor) -> anyhow::Result<Tensor> {
        Ok(self.weights.select(Axis(0), &check_rows(rows)?).into())
    }
}

fn check_row(row: i64) -> Result<usize, Failure> {
    let missing = || Failure::new("no_such_row", format!("the table has {ROWS} rows, and no row {row}"));
    usize::try_from(row).ok().filter(|row| *row < ROWS).ok_or_else(missing)
}

fn check_rows(rows: &Tensor) -> anyhow::Result<Vec<usize>> {
    Ok(rows.view::<i64>()?.into_dimensionality::<Ix1>()?.iter().copied().map(check_row).collect::<Result<_, _>>()?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let path = std::env::args().nth(1).context("give the path of the log")?;
    let table = Arc::new(Mutex::new(Table::open(&path).with_context(|| format!("cannot replay {path}"))?));
    let (read, runtime) = (table.clone(), tokio::runtime::Handle::current());
    let mut terminated = signal(SignalKind::terminate())?;

    let joining = Worker::builder("table", 1)
        .spawner(move |task| _ = runtime.spawn(task))
        .drop_abandoned_calls(true)
        .try_async_function("update", move |_, (rows, deltas): (Tensor, Tensor)| {
            let table = table.clone();
            async move { table.lock().await.update(&rows, &deltas) }
        })
        .try_async_function("look_up", move |_, (rows,): (Tensor,)| {
            let table = read.clone();
            async move { table.lock().await.look_up(&rows) }
        })
        .join_async(Native::from_env()?);
    let worker = tokio::select! {
        worker = joining => worker?,
        _ = terminated.recv() => return Ok(()),
    };

    terminated.recv().await;
    tokio::task::spawn_blocking(move || worker.leave(GRACE)).await??;
    Ok(())
}
