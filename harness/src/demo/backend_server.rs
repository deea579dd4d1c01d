//! Serves the [`Backend`] over HTTP and gRPC, on one port.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::routing::post_service;
use axum::serve::ListenerExt;
use testkit::shop::catalog_server::{Catalog, CatalogServer};
use testkit::shop::{GetProductRequest, Product, WatchProductsRequest};
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;
use tonic::{Request, Response, Status};

use super::backend::{Call, Reply};
use super::{Backend, Demo, NODE_HEADER, REPORT_PATH, item};

/// Room for the connections of a stampede, so that the kernel's queue is not what fails.
const BACKLOG: u32 = 4096;

/// Runs in the harness's own process, on a thread of its own, until it is dropped.
pub struct BackendServer {
    backend: Arc<Backend>,
    addr: SocketAddr,
    _runtime: Runtime,
}

impl BackendServer {
    pub fn start(demo: &Demo) -> Result<Self> {
        let backend = Arc::new(Backend::new(demo));
        let grpc = CatalogServer::new(Grpc(Arc::clone(&backend)));
        let app = Router::new()
            .route("/shop.Catalog/{method}", post_service(grpc).fallback(http))
            .fallback(http)
            .with_state(Arc::clone(&backend));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (addr, server) = runtime.block_on(async { listen(0, app) })?;
        runtime.spawn(server);
        Ok(Self { backend, addr, _runtime: runtime })
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn backend(&self) -> Arc<Backend> {
        Arc::clone(&self.backend)
    }
}

/// Binds a loopback port. The future serves `app` on it.
pub fn listen(port: u16, app: Router) -> Result<(SocketAddr, impl Future<Output = std::io::Result<()>>)> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    let addr = socket.local_addr()?;
    let listener = socket.listen(BACKLOG)?.tap_io(|stream| {
        // Fails only for a connection that is already closed.
        let _ = stream.set_nodelay(true);
    });
    Ok((addr, axum::serve(listener, app).into_future()))
}

async fn http(
    State(backend): State<Arc<Backend>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
) -> Result<String, StatusCode> {
    let path = uri.to_string();
    let node = headers.get(NODE_HEADER).and_then(|node| node.to_str().ok()?.parse().ok());
    let call = match path.clone() {
        _ if uri.path() == REPORT_PATH => Call::Report,
        path if method.is_safe() => Call::Load { path, node },
        path => Call::Write { path },
    };
    match backend.call(call).await {
        Reply::Version(version) => Ok(item(&path, version)),
        Reply::Absent => Err(StatusCode::NOT_FOUND),
        Reply::Failed => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

struct Grpc(Arc<Backend>);

#[tonic::async_trait]
impl Catalog for Grpc {
    type WatchProductsStream = tonic::codegen::BoxStream<Product>;

    async fn get_product(&self, request: Request<GetProductRequest>) -> Result<Response<Product>, Status> {
        let id = request.into_inner().id;
        let name = format!("/products/{id}");
        let (path, node) = (name.clone(), None);
        match Arc::clone(&self.0).call(Call::Load { path, node }).await {
            Reply::Version(version) => Ok(Response::new(Product { id, name, version })),
            Reply::Absent => Err(Status::not_found(name)),
            Reply::Failed => Err(Status::internal("the backend is down")),
        }
    }

    async fn update_product(&self, _: Request<Product>) -> Result<Response<Product>, Status> {
        Err(Status::unimplemented("the demo only reads over gRPC"))
    }

    async fn watch_products(
        &self,
        _: Request<WatchProductsRequest>,
    ) -> Result<Response<Self::WatchProductsStream>, Status> {
        Err(Status::unimplemented("the demo does not stream"))
    }
}
