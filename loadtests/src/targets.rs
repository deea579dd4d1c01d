//! The load balancer: which nodes there are, and which of them take requests.

use tokio::sync::watch;

/// The nodes under load. All start in rotation.
#[derive(Debug)]
pub struct Targets {
    nodes: Vec<Origins>,
    in_rotation: watch::Sender<Vec<bool>>,
}

/// Where one node listens, in the form `http://127.0.0.1:8080`.
#[derive(Clone, Debug)]
pub struct Origins {
    /// For HTTP requests.
    pub http: String,
    /// For gRPC calls. It may be the same.
    pub grpc: String,
}

impl Targets {
    /// There must be at least one node.
    pub fn new(nodes: Vec<Origins>) -> Self {
        let in_rotation = watch::Sender::new(vec![true; nodes.len()]);
        Self { nodes, in_rotation }
    }

    /// Takes a node out of rotation or puts it back. While none is in, requests wait.
    pub fn set_in_rotation(&self, node: usize, included: bool) {
        self.in_rotation.send_modify(|nodes| nodes[node] = included);
    }

    pub(crate) fn is_in_rotation(&self, node: usize) -> bool {
        self.in_rotation.borrow()[node]
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn origins(&self, node: usize) -> &Origins {
        &self.nodes[node]
    }

    /// The node that the random number `lot` picks among those in rotation.
    pub(crate) async fn pick(&self, lot: u32) -> usize {
        let mut changes = self.in_rotation.subscribe();
        let nodes = changes.wait_for(|nodes| nodes.contains(&true)).await;
        let nodes = nodes.expect("`self` holds the sender");
        let included: Vec<_> = (0..nodes.len()).filter(|&node| nodes[node]).collect();
        included[lot as usize % included.len()]
    }
}
