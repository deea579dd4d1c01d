//! The sink gets what was written, or the write is refused.

use crate::support::*;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, fmt::Debug, io};
use tower_stampede::write_behind::{Error, WriteBehind};

fn assert_refused(written: Result<(), Error>) {
    let error = written.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)));
    assert!(with_cause(&error).contains("does not come back as it was written"), "{error:?}");
}

async fn refuses_and_keeps<V: Value + Debug + PartialEq>(refused: V, kept: impl IntoIterator<Item = V>) {
    let rig = Rig::new(Sink::Works);
    let (journal, kept) = (rig.open().await, Vec::from_iter((1..).zip(kept)));
    assert_refused(journal.write(&0, &refused).await);
    write_all(&journal, kept.clone()).await;
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), [kept]);
}

#[tokio::test(start_paused = true)]
async fn some_none_is_refused_at_any_depth() {
    refuses_and_keeps(Some(None), [None, Some(Some(1))]).await;
    refuses_and_keeps(vec![None, Some(())], [vec![None]]).await;
}

#[tokio::test(start_paused = true)]
async fn a_value_that_decodes_as_another_is_refused() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Amount {
        Rough(f64),
        Exact(u64),
    }
    refuses_and_keeps(Amount::Exact(u64::MAX), [Amount::Rough(0.5)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_map_may_come_back_in_another_order() {
    let map: HashMap<_, _> = (0..100).map(|number| (number.to_string(), Some(Some(number)))).collect();
    refuses_and_keeps(HashMap::from([(String::new(), Some(None))]), [map]).await;
}

#[tokio::test(start_paused = true)]
async fn a_key_that_comes_back_as_another_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let journal = WriteBehind::builder(folder.path().join("journal")).open(async |_| io::Result::Ok(()));
    assert_refused(journal.await.unwrap().write(&Some(None::<u32>), &1).await);
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_merged_value_would_change_is_refused() {
    let rig = Rig::new(Sink::Works);
    let journal = rig.open_with(|builder| builder.merge(|_, _| Some(None))).await.unwrap();
    write_all(&journal, [(1, Some(Some(1)))]).await;
    assert_refused(journal.write(&1, &None).await);
    journal.flush().await.unwrap();
    assert_eq!(rig.writes(), [[(1, Some(Some(1)))]]);
}
