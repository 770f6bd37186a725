use farcall::store::{DirectoryStore, Store};
use tempfile::TempDir;

use crate::together;

#[test]
fn exchanges_in_a_directory_are_atomic() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("made/on/demand");
    together(0..4, |_| {
        let (store, mut wins) = (DirectoryStore::new(&path), 0);
        while wins < 25 {
            let seen = store.get("count").unwrap();
            let next = seen.as_ref().map_or(1, |count| count[0] + 1);
            wins += u8::from(store.compare_set("count", seen.as_deref(), &[next]).unwrap());
        }
    });
    assert_eq!(DirectoryStore::new(path).get("count").unwrap(), Some(vec![100]));
}

#[test]
fn keys_stay_apart_and_inside_the_directory() {
    let folder = TempDir::new().unwrap();
    let store = DirectoryStore::new(folder.path().join("store"));
    let keys = ["", "..", "../out", "a/b", "a%2fb", "lock", "draft"];
    keys.iter().for_each(|key| store.set(key, format!("of {key}").as_bytes()).unwrap());
    keys.iter().for_each(|key| assert_eq!(store.get(key).unwrap(), Some(format!("of {key}").into_bytes())));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
