//! The Rust side of `tests/groups/test_rust_workers.py`.
//!
//! ```text
//! test-worker serve TRANSPORT [dynamic]    joins as the environment says, and serves until the group ends
//! test-worker ring                         joins, calls the next rank, and prints the answer
//! test-worker store                        carries out one store query from each line of input
//! ```

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{env, io, thread};

use farcall::backend::Native;
use farcall::half::{bf16, f16};
use farcall::num_complex::Complex;
use farcall::store::{Store, TcpStore};
use farcall::{BoxError, Builder, DType, Element, Event, Failure, RRef, Tensor, Worker};
use serde::{Deserialize, Serialize};

/// Whatever Python can send.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Value {
    None,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    Tensor(Tensor),
    Reference(RRef<Value>),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
}

#[derive(Deserialize)]
struct Point {
    x: f64,
    y: f64,
}

#[derive(Serialize)]
struct Description {
    dtype: String,
    shape: Vec<usize>,
    strides: Vec<usize>,
    elements: Vec<f64>,
}

fn describe(tensor: &Tensor) -> Result<Description, BoxError> {
    fn read<T: Element>(tensor: &Tensor, widen: fn(T) -> f64) -> Result<Vec<f64>, BoxError> {
        Ok(tensor.view::<T>()?.iter().copied().map(widen).collect())
    }
    let elements = match tensor.dtype() {
        DType::BOOL => read::<bool>(tensor, f64::from),
        DType::U8 => read::<u8>(tensor, f64::from),
        DType::U16 => read::<u16>(tensor, f64::from),
        DType::U32 => read::<u32>(tensor, f64::from),
        DType::U64 => read::<u64>(tensor, |x| x as f64),
        DType::I8 => read::<i8>(tensor, f64::from),
        DType::I16 => read::<i16>(tensor, f64::from),
        DType::I32 => read::<i32>(tensor, f64::from),
        DType::I64 => read::<i64>(tensor, |x| x as f64),
        DType::F16 => read::<f16>(tensor, f64::from),
        DType::BF16 => read::<bf16>(tensor, f64::from),
        DType::F32 => read::<f32>(tensor, f64::from),
        DType::COMPLEX64 => read::<Complex<f32>>(tensor, |x| x.re.into()),
        DType::COMPLEX128 => read::<Complex<f64>>(tensor, |x| x.re),
        _ => read::<f64>(tensor, f64::from),
    }?;
    let (shape, strides) = (tensor.shape().to_vec(), tensor.strides().to_vec());
    Ok(Description { dtype: tensor.dtype().to_string(), shape, strides, elements })
}

/// An error reaches Python as the result, so that a test can see its variant.
fn shown(outcome: Result<Value, farcall::Error>) -> Result<Value, BoxError> {
    Ok(outcome.unwrap_or_else(|error| Value::Text(format!("{error:?}"))))
}

fn serve(transport: &str, dynamic: bool) -> Result<(), BoxError> {
    let name = |rank| format!("rust{rank}");
    let builder = if dynamic {
        let rank = env::var("RANK")?.parse()?;
        Worker::builder(name(rank), rank)
    } else {
        Builder::from_env(name)?
    };
    let (held, events) = (Arc::new(Mutex::new(Value::None)), Arc::new(Mutex::new(Vec::new())));
    let (token, (leave, told_to_leave)) = (Arc::new(()), std::sync::mpsc::channel());
    let (seen, counted) = (events.clone(), Arc::downgrade(&token));

    #[derive(Serialize)]
    #[serde(transparent)]
    struct Counted {
        value: Value,
        #[serde(skip)]
        _token: Arc<()>,
    }

    let worker = builder
        .function("add", |_, (a, b): (i64, i64)| Ok(a + b))
        .function("echo", |_, (value,): (Value,)| Ok(value))
        .function("describe", |_, (tensor,)| describe(&tensor))
        .function("narrow", |_, (tensor, dim, start, end): (Tensor, _, _, _)| Ok(tensor.narrow(dim, start..end)?))
        .function("increment", |_, (mut tensor,): (Tensor,)| {
            tensor.view_mut::<f32>()?.mapv_inplace(|x| x + 1.0);
            Ok(tensor)
        })
        .function::<_, ()>("fail", |_, (text,): (String,)| Err(text.into()))
        .function::<_, ()>("panic", |_, (text,): (String,)| panic!("{text}"))
        .function::<_, ()>("stall", |context, ()| {
            context.worker().call::<()>(&context.caller(), "mark", ("stalled",))?;
            loop {
                thread::park();
            }
        })
        .try_function("fail_with", |_, (code,): (String,)| Err::<(), _>(Failure::new(code, "no luck")))
        .function("code", |context, (to, function, argument): (String, String, Value)| {
            let outcome = context.worker().call::<Value>(&to, &function, (argument,));
            Ok(outcome.err().and_then(|error| error.code().map(str::to_owned)))
        })
        .function("bytes", |_, (tensor,): (Tensor,)| Ok((tensor.dtype().to_string(), tensor.to_bytes()?)))
        .function("scale", |_, (Point { x, y }, factor): (Point, Option<f64>)| {
            Ok([x, y].map(|z| z * factor.unwrap_or(1.0)))
        })
        .stream("repeat", |_, (value, count): (Value, usize)| Ok(std::iter::repeat_n(value, count).map(Ok)))
        .async_function("read", |context, (to, function, argument): (String, String, Value)| async move {
            let (mut items, mut read) = (context.worker().stream(&to, &function, (argument,)), Vec::new());
            while let Some(item) = items.next().await {
                read.push(shown(item)?);
            }
            Ok(read)
        })
        .function("call", |context, (to, function, argument): (String, String, Value)| {
            shown(context.worker().call(&to, &function, (argument,)))
        })
        .function("remote", |context, (to, function, argument): (String, String, Value)| {
            shown(context.worker().remote(&to, &function, (argument,)).map(Value::Reference))
        })
        .function("fetch", |context, (reference,)| shown(context.worker().fetch(&reference)))
        .function("share", |context, (value,): (Value,)| Ok(context.worker().share(&value)?))
        .function("local", |_, (reference,): (RRef<Value>,)| shown(reference.local().map(Arc::unwrap_or_clone)))
        .function("hold", move |_, (value,)| Ok(std::mem::replace(&mut *held.lock().unwrap(), value)))
        .function("counted", move |_, (value,)| Ok(Counted { value, _token: token.clone() }))
        .function("count", move |_, ()| Ok(counted.strong_count() - 1))
        .function("transport", |context, ()| Ok(context.worker().transport(&context.caller())?))
        .function("barrier", |context, ()| Ok(context.worker().barrier()?))
        .function("watch", move |context, ()| {
            let events = events.clone();
            let note = move |event| match event {
                Event::Joined(member) => events.lock().unwrap().push(format!("{} joined", member.name())),
                Event::Left(member) => events.lock().unwrap().push(format!("{} left", member.name())),
                Event::Lost(member, _) => events.lock().unwrap().push(format!("{} lost", member.name())),
                _ => {}
            };
            Ok(context.worker().watch(note)?)
        })
        .function("events", move |_, ()| Ok(seen.lock().unwrap().clone()))
        .function("leave", move |_, ()| Ok(leave.send(())?))
        .join(Native::from_env()?.transports([transport]))?;
    println!("joined");
    if dynamic {
        told_to_leave.recv()?;
    }
    Ok(worker.shutdown()?)
}

fn ring() -> Result<(), BoxError> {
    let worker = Worker::from_env(|rank| format!("rust{rank}"))?
        .function("name", |context, ()| Ok(context.worker().me().name().to_owned()))
        .join(Native::from_env()?)?;
    let next = (worker.me().rank() + 1) % worker.members().len() as u32;
    println!("{} reached {}", worker.me().name(), worker.call::<String>(next, "name", ())?);
    Ok(worker.shutdown()?)
}

fn store() -> Result<(), BoxError> {
    let store = TcpStore::new(env::var("MASTER_ADDR")?, env::var("MASTER_PORT")?.parse()?);
    for line in io::stdin().lines() {
        let answer = match line?.split(' ').collect::<Vec<_>>()[..] {
            ["get", key] => store.get(key).map(|value| String::from_utf8_lossy(&value.unwrap_or(b"-".into())).into()),
            ["set", key, value] => store.set(key, value.as_bytes()).map(|()| "done".to_owned()),
            ["exchange", key, expected, value] => {
                let expected = Some(expected.as_bytes()).filter(|_| expected != "-");
                store.compare_set(key, expected, value.as_bytes()).map(|done| done.to_string())
            }
            _ => return Err("unknown query".into()),
        };
        println!("{}", answer.unwrap_or_else(|error| format!("error: {error}")));
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", transport] => serve(transport, false),
        ["serve", transport, "dynamic"] => serve(transport, true),
        ["ring"] => ring(),
        ["store"] => store(),
        _ => Err(format!("unknown command {arguments:?}").into()),
    }
}
