//! Reads a slow body to its end for the cache, while its caller gets each part as it comes.

use super::{
    body::{Body, BodyError},
    budget::Reservation,
};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body as HttpBody, Frame};
use http_body_util::BodyExt;
use std::{
    panic::AssertUnwindSafe,
    pin::Pin,
    task::{Context, Poll, ready},
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

enum Piece {
    Frame(Result<Frame<Bytes>, BodyError>),
    /// The cache has stopped reading, and the caller goes on by itself.
    Rest(Body),
}

/// Why a [`Tee`] has no copy.
pub enum NoCopy {
    /// It is too long, or has trailers.
    Unsuitable,
    OverBudget,
    Broken,
}

/// The cache's side. Dropping it hands what is left of the body to the caller.
pub struct Tee {
    source: Option<Body>,
    /// It holds no more than the copy does, so it needs no bound of its own.
    caller: UnboundedSender<Piece>,
}

impl Tee {
    /// Also returns the caller's body.
    pub fn new(source: Body) -> (Self, Body) {
        let (caller, pieces) = unbounded_channel();
        (Self { source: Some(source), caller }, Body::new(CallersBody { pieces, rest: None }))
    }

    /// It goes on if the caller leaves.
    pub async fn copy(mut self, limit: usize, mut reservation: Reservation) -> Result<Bytes, NoCopy> {
        let mut copy = Vec::new();
        while let Some(source) = &mut self.source {
            let frame = match AssertUnwindSafe(source.frame()).catch_unwind().await {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                // The caller must not poll it again, and take what follows for the whole.
                Err(_panic) => {
                    self.source = None;
                    Err(BodyError::panicked())
                }
            };
            let problem = match frame.as_ref().map(Frame::data_ref) {
                Ok(Some(chunk)) if copy.len() + chunk.len() > limit => Some(NoCopy::Unsuitable),
                Ok(Some(chunk)) if !reservation.grow_to(copy.len() + chunk.len()) => Some(NoCopy::OverBudget),
                Ok(Some(chunk)) => {
                    copy.extend_from_slice(chunk);
                    None
                }
                Ok(None) => Some(NoCopy::Unsuitable),
                Err(_) => Some(NoCopy::Broken),
            };
            let _ = self.caller.send(Piece::Frame(frame));
            problem.map_or(Ok(()), Err)?;
        }
        self.source = None;
        Ok(copy.into_boxed_slice().into())
    }
}

impl Drop for Tee {
    fn drop(&mut self) {
        if let Some(rest) = self.source.take() {
            let _ = self.caller.send(Piece::Rest(rest));
        }
    }
}

struct CallersBody {
    pieces: UnboundedReceiver<Piece>,
    rest: Option<Body>,
}

impl HttpBody for CallersBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        loop {
            if let Some(rest) = &mut self.rest {
                return Pin::new(rest).poll_frame(cx);
            }
            match ready!(self.pieces.poll_recv(cx)) {
                Some(Piece::Rest(rest)) => self.rest = Some(rest),
                Some(Piece::Frame(frame)) => return Poll::Ready(Some(frame)),
                None => return Poll::Ready(None),
            }
        }
    }
}
