//! The cases on tonic, tuned in its favour: a Unix socket on one host, no Nagle delay, payloads as
//! `Bytes`, and HTTP/2 windows and frames that hold a whole message.

use std::path::Path;

use bytes::Bytes;
use farcall::BoxError;
use tokio::net::UnixListener;
use tokio::runtime::{Builder, Runtime};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};

use crate::{Case, Stopwatch, check, payload};

include!(concat!(env!("OUT_DIR"), "/bench.Peer.rs"));

const WINDOW: u32 = 16 << 20;
const FRAME: u32 = 4 << 20;

type Empty = ();

#[derive(Clone, PartialEq, prost::Message)]
pub struct Payload {
    #[prost(bytes = "bytes", tag = "1")]
    data: Bytes,
}

#[tonic::async_trait]
impl peer_server::Peer for Payload {
    async fn nothing(&self, _: Request<()>) -> Result<Response<()>, Status> {
        Ok(Response::new(()))
    }

    async fn swap(&self, theirs: Request<Payload>) -> Result<Response<Payload>, Status> {
        check(&theirs.get_ref().data);
        Ok(Response::new(self.clone()))
    }
}

fn runtime(multi: bool) -> std::io::Result<Runtime> {
    if multi { Builder::new_multi_thread() } else { Builder::new_current_thread() }.enable_all().build()
}

pub fn serve(multi: bool, tcp: bool, folder: &Path) -> Result<(), BoxError> {
    runtime(multi)?.block_on(async {
        let server = Server::builder()
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME);
        let service = peer_server::PeerServer::new(Payload { data: payload().into() });
        if tcp {
            let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
            println!("http://{}", incoming.local_addr()?);
            Ok(server.serve_with_incoming(service, incoming).await?)
        } else {
            let path = folder.join("socket");
            let incoming = UnixListenerStream::new(UnixListener::bind(&path)?);
            println!("unix://{}", path.display());
            Ok(server.serve_with_incoming(service, incoming).await?)
        }
    })
}

pub fn measure(multi: bool, address: String, case: Case) -> Result<Stopwatch, BoxError> {
    let calls = async move {
        let endpoint = Endpoint::from_shared(address)?
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME);
        let mut client = peer_client::PeerClient::new(endpoint.connect().await?);
        let (own, mut stopwatch) = (Payload { data: payload().into() }, Stopwatch::start());
        while stopwatch.lap() {
            match case {
                Case::Call => client.nothing(()).await?.into_inner(),
                Case::Swap => check(&client.swap(own.clone()).await?.get_ref().data),
            }
        }
        Ok(stopwatch)
    };
    // As a task it can share a thread with the connection's own tasks.
    let runtime = runtime(multi)?;
    runtime.block_on(runtime.spawn(calls))?
}
