//! Injects each fault, next to the way to undo it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use loadtests::Name;
use testkit::{Link, wait_until};

use super::commands::Broken;
use super::server::Server;
use super::{Backend, Rig, SILENCE};
use crate::demo::{self, Health};
use crate::interrupt;
use crate::scenario::Fault;

/// Undoes a fault. Fails if it turns out that the fault had no effect.
pub type Cure = Box<dyn FnOnce(&mut Rig) -> Result<()>>;

/// A fault that is in place.
pub struct Injection {
    /// When it took effect, which is before it was confirmed.
    pub began: Instant,
    pub cure: Cure,
}

fn cure(undo: impl FnOnce(&mut Rig) -> Result<()> + 'static) -> Cure {
    Box::new(undo)
}

fn lasting() -> Cure {
    cure(|_| Ok(()))
}

impl Rig {
    /// Returns once the fault is in place. It waits no longer than `timeout` for its chance.
    pub fn inject(&mut self, fault: &Fault, timeout: Duration) -> Result<Injection> {
        let mut began = Instant::now();
        let cure = match fault {
            Fault::RedisDown => {
                let port = self.store.kill()?;
                cure(move |rig| rig.store.restart(port))
            }
            Fault::RedisFrozen => {
                let port = self.store.freeze()?;
                cure(move |rig| rig.store.thaw(port))
            }
            Fault::RedisSlow(delay) => {
                (self.store).break_link(Link::Delay(delay.0), delay.0.min(SILENCE))?;
                cure(|rig| rig.store.heal_link())
            }
            Fault::RedisPartition => {
                self.store.break_link(Link::BlackHole, SILENCE)?;
                cure(|rig| rig.store.heal_link())
            }
            Fault::RedisFlush => {
                self.store.flush()?;
                lasting()
            }
            Fault::RedisBackup => {
                self.store.back_up()?;
                lasting()
            }
            Fault::RedisFull => {
                self.store.fill()?;
                cure(|rig| rig.store.make_room())
            }
            Fault::RedisFailover => {
                let port = self.store.kill()?;
                cure(move |rig| rig.store.finish_failover(port))
            }
            Fault::NodeDown => self.kill_nodes(0..1)?,
            Fault::LeaderKilled => {
                let leader = self.wait_for_leader(timeout)?;
                began = Instant::now();
                self.kill_nodes(leader..leader + 1)?
            }
            Fault::ServiceFrozen => {
                self.nodes.iter().try_for_each(Server::freeze)?;
                self.nodes.iter().try_for_each(Server::confirm_silent)?;
                cure(|rig| rig.nodes.iter().try_for_each(Server::thaw))
            }
            Fault::ColdStart => {
                let restart = self.kill_nodes(0..self.nodes.len())?;
                self.store.clear()?;
                restart(self)?;
                lasting()
            }
            Fault::BackendDown => self.afflict_backend(Health::Down)?,
            Fault::BackendSlow(latency) => self.afflict_backend(Health::Slow(latency.0))?,
            Fault::BackendHung(calls) => self.afflict_backend(Health::Hung(*calls))?,
            Fault::HelperDown(name) => {
                let helper = self.helper_index(name)?;
                self.past_crashes.extend(self.helpers[helper].server.crash()?);
                self.helpers[helper].server.kill()?;
                cure(move |rig| {
                    let server = &mut rig.helpers[helper].server;
                    server.confirm_dead()?;
                    server.spawn()?;
                    server.wait_until_ready()
                })
            }
            Fault::HelperFrozen(name) => {
                let helper = self.helper_index(name)?;
                self.helpers[helper].server.freeze()?;
                self.helpers[helper].server.confirm_silent()?;
                cure(move |rig| rig.helpers[helper].server.thaw())
            }
            Fault::HelperSlow { name, delay } => self.break_link(name, Link::Delay(delay.0))?,
            Fault::HelperCut(name) => self.break_link(name, Link::BlackHole)?,
            Fault::HelperReset(name) => self.break_link(name, Link::Reset)?,
            Fault::Commands(commands) => {
                let broken = Broken::new(commands, &self.launcher)?;
                began = Instant::now();
                cure(|rig| broken.heal().map(|background| rig.background.extend(background)))
            }
            Fault::Traffic => lasting(),
        };
        Ok(Injection { began, cure })
    }

    fn break_link(&self, name: &Name, link: Link) -> Result<Cure> {
        let helper = self.helper_index(name)?;
        let activity = self.helpers[helper].break_link(link)?;
        Ok(cure(move |rig| rig.helpers[helper].heal_link(activity)))
    }

    fn kill_nodes(&mut self, nodes: Range<usize>) -> Result<Cure> {
        (nodes.clone()).for_each(|node| self.targets.set_in_rotation(node, false));
        for node in &mut self.nodes[nodes.clone()] {
            self.past_crashes.extend(node.crash()?);
            node.kill()?;
        }
        Ok(cure(|rig| {
            rig.nodes[nodes.clone()].iter().try_for_each(Server::confirm_dead)?;
            rig.start_nodes(nodes)
        }))
    }

    fn wait_for_leader(&self, timeout: Duration) -> Result<usize> {
        let backend = self.demo_backend()?;
        let mut leader = None;
        wait_until("a node to start a load", timeout, || {
            leader = backend.leader();
            interrupt::check().map(|()| leader.is_some())
        })?;
        leader.context("the wait ends with a leader")
    }

    fn afflict_backend(&self, health: Health) -> Result<Cure> {
        let backend = self.demo_backend()?;
        backend.set_health(health);
        Ok(cure(move |_| {
            let calls = backend.set_health(Health::Normal);
            ensure!(calls > 0, "the fault affected no call to the backend; shorten the ttl");
            Ok(())
        }))
    }

    fn demo_backend(&self) -> Result<Arc<demo::Backend>> {
        match &self.backend {
            Backend::Demo(server) => Ok(server.backend()),
            _ => bail!("this fault needs [demo]"),
        }
    }

    fn helper_index(&self, name: &Name) -> Result<usize> {
        let index = self.helpers.iter().position(|helper| helper.name == *name);
        index.with_context(|| format!("there is no helper named `{name}`"))
    }
}
