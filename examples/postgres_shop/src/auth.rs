//! A bearer token and a login, standing in for whatever your service checks.

use axum::{
    Json,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use blake3::Hash;
use std::time::UNIX_EPOCH;

const SESSION_SECONDS: u64 = 3600;

/// Kept as a hash, which compares in constant time.
#[derive(Clone, Copy)]
pub struct Token(Hash);

impl Token {
    pub fn new(token: &str) -> Self {
        Self(blake3::hash(token.as_bytes()))
    }

    fn is(self, given: &str) -> bool {
        Self::new(given).0 == self.0
    }

    /// A session is its expiry and this signature, so every node can check it without the database.
    fn sign(self, expiry: u64) -> Hash {
        blake3::keyed_hash(self.0.as_bytes(), &expiry.to_le_bytes())
    }

    fn has_signed(self, session: &str) -> bool {
        let parts = session.split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse::<Hash>().ok()));
        parts.is_some_and(|(expiry, signature)| expiry > now() && signature == self.sign(expiry))
    }
}

/// Trades the token for a session: a cookie for a browser, and the same text in the body for a program.
pub async fn log_in(State(token): State<Token>, Json(given): Json<String>) -> Response {
    if !token.is(&given) {
        return refusal();
    }
    let expiry = now() + SESSION_SECONDS;
    let session = format!("{expiry}.{}", token.sign(expiry));
    ([(header::SET_COOKIE, format!("session={session}; HttpOnly; SameSite=Strict"))], Json(session))
        .into_response()
}

pub async fn require(State(token): State<Token>, request: Request, next: Next) -> Response {
    let is_known = credentials(request.headers()).any(|given| token.is(given) || token.has_signed(given));
    if is_known { next.run(request).await } else { refusal() }
}

fn credentials(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = |name| headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    let cookies = values(header::COOKIE).flat_map(|cookies| cookies.split("; "));
    let bearers = values(header::AUTHORIZATION).filter_map(|value| value.strip_prefix("Bearer "));
    bearers.chain(cookies.filter_map(|cookie| cookie.strip_prefix("session=")))
}

fn refusal() -> Response {
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")]).into_response()
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_holds_only_unchanged_and_until_it_expires() {
        let (token, later) = (Token::new("secret"), now() + 60);
        assert!(token.has_signed(&format!("{later}.{}", token.sign(later))));
        assert!(!token.has_signed(&format!("{}.{}", later + 1, token.sign(later))));
        assert!(!token.has_signed(&format!("{later}.{}", Token::new("other").sign(later))));
        assert!(!token.has_signed(&format!("1.{}", token.sign(1))));
    }
}
