//! Describes the gRPC service in Rust, so that no `protoc` is needed.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name: &str, route: &str, message: &str| {
        let method = Method::builder().name(name).route_name(route).input_type(message).output_type(message);
        method.codec_path("tonic_prost::ProstCodec").build()
    };
    let service = Service::builder()
        .name("Peer")
        .package("bench")
        .method(method("nothing", "Nothing", "crate::on_tonic::Empty"))
        .method(method("swap", "Swap", "crate::on_tonic::Payload"));
    Builder::new().compile(&[service.build()]);
}
