//! A Redis Cluster of three primaries, each with a replica.

use anyhow::{Context, Result};

use crate::redis::PATIENCE;
use crate::{Port, Redis, wait_until};

const PRIMARIES: usize = 3;
const SLOTS: usize = 16_384;

/// A cluster that promotes a replica within a few seconds of losing its primary.
#[derive(Debug)]
pub struct Cluster {
    /// The three first primaries, then their replicas in the same order.
    pub servers: Vec<Redis>,
    bus_ports: Vec<Port>,
}

impl Cluster {
    /// Starts all six servers, and waits until every slot is served and replicated.
    pub fn start() -> Result<Self> {
        let ports: Vec<_> = (0..2 * PRIMARIES).map(|_| Port::reserve_with_bus()).collect::<Result<_>>()?;
        let (ports, bus_ports): (Vec<_>, _) = ports.into_iter().unzip();
        let servers = ports.into_iter().map(start_member).collect::<Result<_>>()?;
        let cluster = Self { servers, bus_ports };
        cluster.assign_slots()?;
        cluster.introduce()?;
        cluster.attach_replicas()?;
        cluster.wait_until_serving()?;
        Ok(cluster)
    }

    /// `redis+cluster://HOST:PORT,...`, with all six servers.
    pub fn url(&self) -> String {
        let addrs: Vec<_> = self.servers.iter().map(|s| s.addr().to_string()).collect();
        format!("redis+cluster://{}", addrs.join(","))
    }

    /// Waits until there are three live primaries that all consider every slot served, as they do
    /// once a failover is over.
    pub fn wait_until_serving(&self) -> Result<()> {
        wait_until("the cluster to serve every slot", PATIENCE, || {
            let primaries = self.servers.iter().filter(|server| server.is_primary());
            let serving = primaries.filter(|server| {
                let info = server.run::<String>(&["CLUSTER", "INFO"]);
                info.is_ok_and(|info| info.contains("cluster_state:ok"))
            });
            Ok(serving.count() == PRIMARIES)
        })
        .with_context(|| self.views())
    }

    /// What each member takes the cluster to be, and what it has logged.
    fn views(&self) -> String {
        let view = |server: &Redis| {
            let members = server.run(&["CLUSTER", "NODES"]).unwrap_or_else(|error| format!("{error:#}\n"));
            format!("{} sees:\n{members}and has logged:\n{}\n", server.addr(), server.log())
        };
        self.servers.iter().map(view).collect()
    }

    /// Moves the hash slot of `key`, with its keys, to another primary.
    pub fn move_slot_of(&self, key: &str) -> Result<()> {
        let primaries: Vec<_> = self.servers.iter().filter(|server| server.is_primary()).collect();
        let slot = primaries[0].run::<u16>(&["CLUSTER", "KEYSLOT", key])?.to_string();
        let owner = primaries.iter().position(|server| server.run::<()>(&["EXISTS", key]).is_ok());
        let owner = owner.context("no primary serves the slot")?;
        let (from, to) = (primaries[owner], primaries[(owner + 1) % primaries.len()]);
        let (from_id, to_id): (String, String) =
            (from.run(&["CLUSTER", "MYID"])?, to.run(&["CLUSTER", "MYID"])?);
        to.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from_id])?;
        from.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to_id])?;
        loop {
            let keys: Vec<String> = from.run(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000"])?;
            if keys.is_empty() {
                break;
            }
            let port = to.port().to_string();
            let command = ["MIGRATE", "127.0.0.1", &port, "", "0", "5000", "REPLACE", "KEYS"];
            from.run::<()>(&command.into_iter().chain(keys.iter().map(String::as_str)).collect::<Vec<_>>())?;
        }
        [to, from]
            .into_iter()
            .chain(primaries)
            .try_for_each(|server| server.run(&["CLUSTER", "SETSLOT", &slot, "NODE", &to_id]))
    }

    fn assign_slots(&self) -> Result<()> {
        for (i, server) in self.servers.iter().enumerate() {
            // Distinct epochs spare the members a round of settling collisions.
            server.run::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(i + 1).to_string()])?;
            if i < PRIMARIES {
                server.serve_slots(i * SLOTS / PRIMARIES..(i + 1) * SLOTS / PRIMARIES)?;
            }
        }
        Ok(())
    }

    fn introduce(&self) -> Result<()> {
        for (i, (server, bus)) in self.servers.iter().zip(&self.bus_ports).enumerate() {
            let (port, bus) = (server.port().to_string(), bus.number().to_string());
            for earlier in &self.servers[..i] {
                earlier.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus])?;
            }
        }
        Ok(())
    }

    fn attach_replicas(&self) -> Result<()> {
        let (primaries, replicas) = self.servers.split_at(PRIMARIES);
        for (primary, replica) in primaries.iter().zip(replicas) {
            let id: String = primary.run(&["CLUSTER", "MYID"])?;
            wait_until("a replica to learn of its primary", PATIENCE, || {
                Ok(replica.run::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok())
            })?;
        }
        replicas.iter().try_for_each(Redis::wait_for_sync)?;
        // A primary votes only for a server that it knows to be a replica.
        self.servers.iter().try_for_each(|server| {
            wait_until("the cluster to learn of its replicas", PATIENCE, || {
                let members: String = server.run(&["CLUSTER", "NODES"])?;
                Ok(members.matches("slave").count() == PRIMARIES)
            })
        })
    }
}

fn start_member(port: Port) -> Result<Redis> {
    let args = [
        ["--cluster-enabled", "yes"],
        ["--cluster-node-timeout", "1000"],
        // A replica that has received no byte yet takes no part in a failover.
        ["--repl-ping-replica-period", "1"],
    ];
    Redis::start_on(port, args.as_flattened())
}
