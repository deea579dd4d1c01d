//! Generates the `shop` gRPC code in pure Rust, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "protos")]
    tonic_prost_build::compile_fds(protox::compile(["shop.proto"], ["proto"])?)?;
    Ok(())
}
