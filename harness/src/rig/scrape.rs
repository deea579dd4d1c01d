//! Reads a service's own count of its backend calls, in the Prometheus text format.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use reqwest::blocking::Client;

use crate::monitor::Meter;
use crate::recording::{Reading, combine};
use crate::scenario::Metrics;

/// How long a reading waits for the pages. One that comes later is part of a later reading.
const WAIT: Duration = Duration::from_millis(80);
/// A node's last page stands in for this long. After that, the node is a gap in the reading.
const MAX_AGE: Duration = Duration::from_millis(500);

/// A node's number, and its page or why there is none.
type Page = (usize, Result<String, String>);

struct Node {
    url: String,
    /// False while a fault keeps it down or frozen.
    is_serving: Arc<AtomicBool>,
    /// Makes its thread fetch the page.
    ask: mpsc::Sender<()>,
    is_asked: bool,
    read_at: Instant,
    error: Option<String>,
    /// `None` before the first page.
    calls: Option<f64>,
    in_flight: Option<f64>,
}

/// Adds up the nodes, each given by its origin and whether it is serving. Each is read on a thread
/// of its own, so that a slow one holds up no other.
pub fn meter(client: &Client, nodes: Vec<(&str, Arc<AtomicBool>)>, metrics: Metrics) -> Meter {
    let (sender, pages) = mpsc::channel();
    let start = |(index, (origin, is_serving))| {
        Node::start(index, format!("{origin}{}", metrics.path.0), is_serving, client.clone(), sender.clone())
    };
    let mut nodes: Vec<_> = nodes.into_iter().enumerate().map(start).collect();
    Box::new(move || {
        let deadline = Instant::now() + WAIT;
        nodes.iter_mut().for_each(Node::ask);
        let mut reading = Reading::default();
        while nodes.iter().any(|node| node.is_asked)
            && let Ok((index, page)) = pages.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            reading.calls = add(reading.calls, nodes[index].take(page, &metrics));
        }
        for node in &nodes {
            if node.read_at.elapsed() <= MAX_AGE {
                reading.in_flight = add(reading.in_flight, node.in_flight);
            } else {
                let error = node.error.clone().unwrap_or_else(|| format!("it took over {MAX_AGE:?}"));
                reading.gap = Some(format!("{} could not be read: {error}", node.url));
            }
        }
        reading
    })
}

fn add(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    combine(a, b, |a, b| a + b)
}

impl Node {
    fn start(
        index: usize,
        url: String,
        is_serving: Arc<AtomicBool>,
        client: Client,
        pages: mpsc::Sender<Page>,
    ) -> Self {
        let (ask, asked) = mpsc::channel();
        let target = url.clone();
        let fetch = move || client.get(&target).send()?.error_for_status()?.text();
        let page = move || fetch().map_err(|error| format!("{:#}", anyhow::Error::from(error.without_url())));
        std::thread::spawn(move || asked.iter().try_for_each(|()| pages.send((index, page()))));
        let read_at = Instant::now();
        Self { url, is_serving, ask, is_asked: false, read_at, error: None, calls: None, in_flight: None }
    }

    fn ask(&mut self) {
        if !self.is_serving.load(Ordering::Relaxed) {
            // It starts no calls, so nothing is missed.
            (self.read_at, self.in_flight) = (Instant::now(), None);
        } else if !self.is_asked {
            self.is_asked = self.ask.send(()).is_ok();
        }
    }

    /// Returns the calls since its last page.
    fn take(&mut self, page: Result<String, String>, metrics: &Metrics) -> Option<f64> {
        self.is_asked = false;
        self.error = page.as_ref().err().cloned();
        let page = page.ok()?;
        self.read_at = Instant::now();
        let value = |name: &Option<String>| total(&page, name.as_ref()?);
        self.in_flight = value(&metrics.backend_in_flight);
        // A counter may appear only with its first call.
        let calls = value(&metrics.backend_calls);
        let before = self.calls.replace(calls.unwrap_or(0.0))?;
        // A counter that fell belongs to a node that was restarted.
        calls.map(|calls| if calls < before { calls } else { calls - before })
    }
}

/// The sum of every series of the metric `name`.
fn total(page: &str, name: &str) -> Option<f64> {
    let value = |line: &str| {
        let rest = line.trim_start().strip_prefix(name)?;
        let rest = match rest.chars().next()? {
            '{' => rest.rsplit_once('}')?.1,
            ' ' | '\t' => rest,
            _ => return None,
        };
        rest.split_whitespace().next()?.parse::<f64>().ok()
    };
    page.lines().filter_map(value).reduce(|a, b| a + b)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn calls_count_from_the_first_reading_and_across_a_restart() {
        let node = TcpListener::bind("127.0.0.1:0").unwrap();
        let origin = format!("http://{}", node.local_addr().unwrap());
        std::thread::spawn(move || {
            for (calls, stream) in [100, 130, 4].into_iter().zip(node.incoming()) {
                let mut stream = stream.unwrap();
                assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
                write!(stream, "HTTP/1.0 200 OK\r\n\r\ncalls {calls}\n").unwrap();
            }
        });
        let metrics = toml::from_str("path = '/'\nbackend_calls = 'calls'").unwrap();
        let client = Client::builder().no_proxy().build().unwrap();
        let mut meter = meter(&client, vec![(&origin, Arc::new(true.into()))], metrics);
        let calls: Vec<_> = std::iter::repeat_with(|| meter().calls).take(100).flatten().take(2).collect();
        assert_eq!(calls, [30.0, 4.0]);
    }

    #[test]
    fn a_metric_is_the_sum_of_its_own_series() {
        let page = "# TYPE calls counter\n\
                    calls{route=\"/a/{id} b\"} 3 1700000000\n\
                    calls 4e0\n\
                    calls_created 1700000000\n";
        assert_eq!(total(page, "calls"), Some(7.0));
        assert_eq!(total(page, "call"), None);
    }
}
