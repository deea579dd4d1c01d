//! A scenario's requests, with the files and the environment variables that they name.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use prost_reflect::MethodDescriptor;

use super::keys::Keys;
use super::{Escape, Login, Request, Values, Variables, message_from_json, redact};

/// Everything that is needed to make each request. It has no `Debug`, as it holds secrets.
pub struct Script {
    pub(crate) kinds: Vec<Kind>,
    pub(crate) login: Option<(Login, Kind)>,
    pub(crate) environment: Variables,
}

/// One kind of request, ready to be filled in.
pub(crate) struct Kind {
    pub request: Request,
    pub keys: Keys,
    pub grpc: Option<MethodDescriptor>,
    pub body_escape: Escape,
}

impl Script {
    /// Reads the files of keys and of gRPC descriptors in `folder`, and this process's variables.
    pub fn open(requests: &[Request], login: Option<&Login>, folder: &Path) -> Result<Self> {
        let mut environment = Variables::new();
        let mut open = |request: &Request| {
            let kind = read_variables(request, &mut environment);
            let kind = kind.and_then(|()| Kind::open(request, folder, &environment));
            kind.with_context(|| format!("in `{}`", request.name))
        };
        let kinds = requests.iter().map(&mut open).collect::<Result<_>>()?;
        let login = login.map(|login| anyhow::Ok((login.clone(), open(&login.request())?))).transpose()?;
        Ok(Self { kinds, login, environment })
    }

    pub(crate) fn sessions(&self) -> usize {
        self.login.as_ref().map_or(1, |(login, _)| login.sessions.get().into())
    }
}

fn read_variables(request: &Request, environment: &mut Variables) -> Result<()> {
    for placeholder in request.placeholders() {
        if let Some(name) = placeholder.strip_prefix("env.") {
            let value = std::env::var(name).ok().filter(|value| !value.is_empty());
            let value =
                value.with_context(|| format!("the environment variable {name} is not set, or is empty"))?;
            environment.insert(placeholder.to_owned(), value);
        }
    }
    Ok(())
}

impl Kind {
    fn open(request: &Request, folder: &Path, environment: &Variables) -> Result<Self> {
        let keys = Keys::open(&request.keys.clone().unwrap_or_default(), folder)?;
        let grpc = request.grpc.as_ref().map(|grpc| grpc.open(&request.path.plain_text(), folder));
        let kind = Self {
            request: request.clone(),
            keys,
            grpc: grpc.transpose()?,
            body_escape: body_escape(request),
        };
        kind.try_out(environment)?;
        Ok(kind)
    }

    /// Fills in one request, so that a mistake shows before anything is started.
    fn try_out(&self, environment: &Variables) -> Result<()> {
        let values = Values { key: &self.keys.text(0), path: None, variables: Some(environment) };
        for (name, value) in &self.request.headers {
            HeaderValue::try_from(value.fill(values, Escape::None))
                .with_context(|| format!("a variable puts a control character into the header {name}"))?;
        }
        let needs_login = |name: &str| name.starts_with("login.");
        if let (Some(method), Some(body)) = (&self.grpc, &self.request.body)
            && !body.placeholders().any(needs_login)
        {
            message_from_json(method, &body.fill(values, self.body_escape))
                .map_err(|error| anyhow!(redact(&format!("{error:#}"), environment)))?;
        }
        Ok(())
    }
}

/// By the `Content-Type`, or without one by how the body begins.
fn body_escape(request: &Request) -> Escape {
    let content_type = request.headers.iter().find(|(name, _)| name == CONTENT_TYPE);
    let content_type = content_type.map(|(_, value)| value.plain_text().to_ascii_lowercase());
    let body = request.body.as_ref().map(|body| body.plain_text()).unwrap_or_default();
    match content_type {
        Some(name) if name.contains("json") => Escape::Json,
        Some(name) if name.contains("x-www-form-urlencoded") => Escape::Url,
        None if body.trim_start().starts_with(['{', '[']) => Escape::Json,
        _ => Escape::None,
    }
}
