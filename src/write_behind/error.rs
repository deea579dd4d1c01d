//! What goes wrong with a write or its journal.

use crate::{Cause, ConfigError};
use std::path::{Path, PathBuf};
use tower::BoxError;

/// Why a write was not acknowledged, or a journal not opened or emptied.
///
/// A cause is the [`source`](std::error::Error::source), so the message does not repeat it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The file is in use, damaged, of another format or of other types, or its disk failed.
    ///
    /// The file is kept. An open journal goes on flushing, and takes writes again once its disk does.
    #[error("cannot use the write-behind journal {}", path.display())]
    Journal {
        /// The journal's file.
        path: PathBuf,
        /// What is wrong with it.
        #[source]
        cause: Cause,
    },
    /// The write is too large, does not come back from its bytes as it was, or made the merge function panic.
    #[error("the write cannot be journalled")]
    Invalid(#[source] Cause),
    /// The sink has fallen behind, and made no room within [`max_wait`](super::Builder::max_wait).
    #[error("the write-behind journal is full")]
    Full,
    /// It has been shut down.
    #[error("the write-behind journal is closed")]
    Closed,
    /// The shutdown left this many writes in the journal. They are flushed when it is next opened.
    #[error("{0} writes are left in the write-behind journal")]
    Unflushed(usize),
}

impl Error {
    pub(super) fn journal(path: &Path, cause: impl Into<BoxError>) -> Self {
        Self::Journal { path: path.into(), cause: cause.into().into() }
    }

    /// The source as a field of a log line. Some subscribers would leave it out of a field that holds the error.
    pub(super) fn logged_cause(&self) -> Option<impl tracing::Value> {
        std::error::Error::source(self).map(tracing::field::display)
    }

    pub(super) fn invalid(cause: impl Into<BoxError>) -> Self {
        Self::Invalid(cause.into().into())
    }
}
