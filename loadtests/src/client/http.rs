//! Sends a call over HTTP, through a goose user.

use std::time::Duration;

use anyhow::Result;
use goose::goose::{GooseRequest, GooseUser, goose_method_from_method};
use http::header::HOST;
use http::{HeaderValue, Method};
use reqwest::redirect::Policy;
use reqwest::{Client, Response};

use super::{Answer, Call, Exchange};
use crate::Status;

/// The rest of a body is read and timed, but not searched.
const SEARCHED_BYTES: usize = 1 << 20;

/// One client for all users. `host` is what every node sees, as behind a load balancer.
pub(super) fn client(host: &str) -> Result<Client> {
    // Neither a proxy nor a redirect may carry the load away from the targets.
    let client = Client::builder().no_proxy().redirect(Policy::none()).no_gzip();
    Ok(client.default_headers([(HOST, HeaderValue::from_str(host)?)].into_iter().collect()).build()?)
}

/// An error is the generator's own.
pub(super) async fn exchange(
    user: &mut GooseUser,
    call: &Call<'_>,
    origin: &str,
    timeout: Duration,
) -> Result<Exchange> {
    let (path, mut headers) = (call.path(), call.headers()?);
    let cookies = call.cookie_session().and_then(|session| session.cookies(&path, &headers, origin));
    if let Some(cookies) = &cookies {
        cookies.add_to(&mut headers)?;
    }
    // Appended and not resolved, so that a path such as `//host/` stays a path.
    let mut builder = user.client.request(call.method.clone(), format!("{origin}{path}"));
    builder = builder.headers(headers).timeout(timeout);
    if let Some(body) = call.body() {
        builder = builder.body(body);
    }
    let (response, metric) = if is_known_to_goose(call.method) {
        let mut request = GooseRequest::builder().name(&*call.kind.request.name).set_request_builder(builder);
        if let Some(Status::Http(status)) = call.kind.request.expect.status {
            request = request.expect_status_code(status.as_u16());
        }
        let sent = user.request(request.build()).await?;
        (sent.response, Some(sent.request))
    } else {
        (builder.send().await, None)
    };
    let answer = async { read(response?).await }.await;
    if let (Ok(answer), Some(cookies)) = (&answer, &cookies) {
        cookies.keep(&answer.headers);
    }
    Ok(Exchange { answer: answer.map_err(Into::into), metric })
}

fn is_known_to_goose(method: &Method) -> bool {
    goose_method_from_method(method.clone()).is_ok()
}

async fn read(mut response: Response) -> reqwest::Result<Answer> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk[..chunk.len().min(SEARCHED_BYTES - body.len())]);
    }
    let url = response.url();
    Ok(Answer {
        path: match url.query() {
            Some(query) => format!("{}?{query}", url.path()),
            None => url.path().to_owned(),
        },
        status: Status::Http(response.status()),
        headers: std::mem::take(response.headers_mut()),
        body: String::from_utf8_lossy(&body).into_owned(),
    })
}
