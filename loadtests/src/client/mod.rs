//! Sends one request as a load balancer would, and measures the answer.

mod call;
mod grpc;
mod http;
mod session;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use ::http::HeaderMap;
use anyhow::{Context, Result, anyhow, bail, ensure};
use goose::goose::GooseUser;
use goose::metrics::GooseRequestMetric;
use rustix::io::Errno;
use tokio::time::{Instant, timeout_at};
use tonic::transport::Channel;

pub(crate) use self::call::Call;
pub(crate) use self::session::Session;
use crate::schedule::{Subject, Ticket};
use crate::staleness::{Seen, Writes};
use crate::{Outcome, Overloaded, Sample, Script, Source, Staleness, Status, Targets};

const QUOTED_CHARS: usize = 120;
/// Enough for the whole of a token that starts within the quote.
const REDACTED_BYTES: usize = 16 * 1024;
/// Checking a password can take far longer than a request's deadline.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// What all users share to send requests.
pub(crate) struct Client {
    pub http: reqwest::Client,
    /// One for each node.
    channels: Vec<Channel>,
    script: Arc<Script>,
    deadline: Duration,
    targets: Arc<Targets>,
    writes: Writes,
}

pub(crate) struct Answer {
    /// The path and query as they went on the wire.
    path: String,
    status: Status,
    headers: HeaderMap,
    body: String,
}

struct Exchange {
    answer: Result<Answer>,
    /// What goose has recorded, if it sent the request.
    metric: Option<GooseRequestMetric>,
}

impl Client {
    /// Must be called inside the runtime.
    pub fn new(script: Arc<Script>, deadline: Duration, targets: Arc<Targets>) -> Result<Self> {
        // Caches key on the host, so all nodes are given the first one's.
        let first = targets.origins(0);
        let http = http::client(first.http.trim_start_matches("http://"))?;
        let channel = |node| grpc::channel(&targets.origins(node).grpc, &first.grpc);
        let channels = (0..targets.len()).map(channel).collect::<Result<_>>()?;
        Ok(Self { http, channels, script, deadline, targets, writes: Writes::default() })
    }

    /// Starts the session with that number, logging in if the script says how.
    pub async fn start_session(&self, user: &mut GooseUser, number: usize) -> Result<Session> {
        let mut session = Session::new(self.script.environment.clone(), self.script.login.is_some());
        let Some((login, kind)) = &self.script.login else {
            return Ok(session);
        };
        let subject = Subject::Key(number as u64);
        let call = Call::new(kind, &subject, Some(&session));
        let failed = format!("the login ({call}) failed");
        let exchange = self.exchange(user, &call, number % self.targets.len(), LOGIN_TIMEOUT).await?;
        let answer = exchange.answer.map_err(root_cause).context(failed.clone())?;
        // A form's login ends in a redirect.
        ensure!(
            answer.status.is_success() || answer.status.is_redirection(),
            "{failed}: {}",
            answer.quote(&call)
        );
        session.capture(login, &answer).context(failed.clone())?;
        ensure!(
            !login.capture.is_empty() || self.sends_cookies(&session),
            "{failed}: it was answered {}, but set no cookie that a request would send. If the cookie has a \
             Domain, give the login and the requests that Host header; for a token, add `capture`",
            answer.status
        );
        Ok(session)
    }

    fn sends_cookies(&self, session: &Session) -> bool {
        self.script.kinds.iter().any(|kind| {
            let call = Call::new(kind, &Subject::Key(0), Some(session));
            let (headers, origin) = (call.headers().unwrap_or_default(), &self.targets.origins(0).http);
            session.cookies(&call.path(), &headers, origin).is_some_and(|cookies| !cookies.is_empty())
        })
    }

    /// Sends `ticket` now, and measures it from `due`. An error is the generator's own.
    pub async fn send(&self, user: &mut GooseUser, ticket: &Ticket, due: Instant) -> Result<Sample> {
        let session = Arc::clone(user.get_session_data::<Arc<Session>>().context("a user has no session")?);
        let call = Call::new(&self.script.kinds[ticket.request], &ticket.subject, Some(&session));
        let sent = Instant::now();
        let exchange = self.balance(user, &call, ticket.lot, due + self.deadline).await?;
        let mut sample = Sample {
            request: ticket.request,
            due: ticket.due,
            lag: sent - due,
            latency: due.elapsed(),
            outcome: Outcome::Timeout,
            status: Status::Timeout,
            source: None,
            staleness: None,
            problem: None,
        };
        let mut metric = None;
        if let Some((node, exchange)) = exchange {
            metric = exchange.metric;
            match exchange.answer {
                Ok(answer) => {
                    sample.outcome = call.judge(&answer);
                    sample.status = answer.status;
                    sample.source = Source::of(&answer.headers);
                    match sample.outcome {
                        Outcome::Success => {
                            sample.staleness = self.follow_version(&call, &answer, node, sent)
                        }
                        Outcome::Shed => {}
                        _ => sample.problem = Some(format!("{call}: {}", answer.quote(&call))),
                    }
                }
                Err(error) if sample.latency < self.deadline => {
                    (sample.outcome, sample.status) = (Outcome::Error, Status::Broken);
                    sample.problem = Some(format!("{call}: {}", root_cause(error)));
                }
                Err(_) => {}
            }
        }
        // An answer can be read after the deadline, but its client would have been gone.
        if sample.latency >= self.deadline && matches!(sample.outcome, Outcome::Success | Outcome::Shed) {
            (sample.outcome, sample.status) = (Outcome::Timeout, Status::Timeout);
        }
        tell_goose(user, &call, metric, &sample).await?;
        Ok(sample)
    }

    /// Sends a read again if its node left the rotation under it. `None` if no node came in time.
    async fn balance(
        &self,
        user: &mut GooseUser,
        call: &Call<'_>,
        lot: u32,
        deadline: Instant,
    ) -> Result<Option<(usize, Exchange)>> {
        while let Ok(node) = timeout_at(deadline, self.targets.pick(lot)).await {
            let exchange = self.exchange(user, call, node, deadline - Instant::now()).await?;
            let lost = exchange.answer.is_err() && !self.targets.is_in_rotation(node);
            if !(lost && call.method.is_safe()) {
                return Ok(Some((node, exchange)));
            }
        }
        Ok(None)
    }

    async fn exchange(
        &self,
        user: &mut GooseUser,
        call: &Call<'_>,
        node: usize,
        timeout: Duration,
    ) -> Result<Exchange> {
        let exchange = match &call.kind.grpc {
            Some(method) => {
                Box::pin(grpc::exchange(self.channels[node].clone(), call, method, timeout)).await
            }
            None => http::exchange(user, call, &self.targets.origins(node).http, timeout).await,
        };
        let exchange = exchange.map_err(|error| {
            anyhow!("cannot make the request {call}: {}", call.redact(&format!("{error:#}")))
        })?;
        if let Some(shortage) = exchange.answer.as_ref().err().and_then(own_shortage) {
            bail!(Overloaded(format!("ran out of {shortage}")));
        }
        Ok(exchange)
    }

    fn follow_version(
        &self,
        call: &Call<'_>,
        answer: &Answer,
        node: usize,
        sent: Instant,
    ) -> Option<Staleness> {
        let version = call.version(answer)?;
        if call.method.is_safe() {
            return self.writes.staleness(&answer.path, node, Seen { version, at: sent });
        }
        self.writes.record(&answer.path, node, Seen { version, at: Instant::now() });
        None
    }
}

/// Brings goose's tables into line with the sample. goose itself judges only the status.
async fn tell_goose(
    user: &mut GooseUser,
    call: &Call<'_>,
    metric: Option<GooseRequestMetric>,
    sample: &Sample,
) -> Result<()> {
    let succeeded = sample.outcome == Outcome::Success;
    match metric {
        Some(metric) if metric.success == succeeded => {}
        Some(mut metric) if succeeded => user.set_success(&mut metric)?,
        // It always returns an error, for a transaction to pass on.
        Some(mut metric) => drop(user.set_failure(&format!("{:?}", sample.outcome), &mut metric, None, None)),
        None => {
            let status = match sample.status {
                Status::Http(status) => Some(status.as_u16()),
                _ => None,
            };
            let (name, error) = (&call.kind.request.name, sample.status.to_string());
            let method = call.method_label();
            user.record_custom_request_duration(
                method,
                name,
                sample.latency,
                succeeded,
                status,
                Some(&error),
            )
            .await?;
        }
    }
    Ok(())
}

/// The other errors of the chain hold the URL, in which there may be a secret.
fn root_cause(error: anyhow::Error) -> anyhow::Error {
    anyhow::Error::msg(error.root_cause().to_string())
}

/// What this machine has run out of, if that is why a request failed.
fn own_shortage(error: &anyhow::Error) -> Option<&'static str> {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.find_map(|cause| match Errno::from_io_error(cause)? {
        Errno::MFILE | Errno::NFILE => Some("file descriptors; raise `ulimit -n`"),
        Errno::ADDRNOTAVAIL => Some("ports; keep connections alive"),
        _ => None,
    })
}

impl Answer {
    fn quote(&self, call: &Call<'_>) -> String {
        let body = self.body.trim();
        let start = call.redact(&body[..body.floor_char_boundary(REDACTED_BYTES)]);
        let start: String = start.chars().take(QUOTED_CHARS).collect();
        let stated = call.stated_status().filter(|stated| *stated != self.status);
        let instead = stated.map(|stated| format!(", where {stated} was expected")).unwrap_or_default();
        format!("status {}, body {start:?}{instead}", self.status)
    }
}
