//! The page allocator.

use tilefold::{Error, PageCopy, PagePool};

#[test]
fn a_fork_copies_only_the_open_page_and_only_when_it_grows() {
    let mut pool = PagePool::new(8, 4).unwrap();
    let parent = pool.allocate(6).unwrap();
    let child = pool.fork(parent).unwrap();
    assert_eq!((pool.free_pages(), pool.extend(child, 0)), (6, Ok(None)));
    assert_eq!(pool.extend(child, 3), Ok(Some(PageCopy { from: 1, to: 2 })));
    assert_eq!(pool.extend(parent, 1), Ok(None));
    assert_eq!(pool.block_table(&[parent, child], 3).unwrap(), [0, 1, -1, 0, 2, 3]);
    pool.free(parent).unwrap();
    assert_eq!(pool.free_pages(), 5);
    pool.free(child).unwrap();
    assert_eq!(pool.free_pages(), 8);
}

#[test]
fn a_full_pool_is_an_error_that_loses_nothing() {
    let mut pool = PagePool::new(3, 4).unwrap();
    let parent = pool.allocate(6).unwrap();
    let child = pool.fork(parent).unwrap();
    assert_eq!(pool.allocate(5), Err(Error::PoolFull { needed: 2, free: 1 }));
    assert_eq!(pool.extend(child, 3), Err(Error::PoolFull { needed: 2, free: 1 }));
    assert!(pool.extend(child, usize::MAX).is_err());
    assert_eq!((pool.tokens(child), pool.free_pages()), (Ok(6), 1));
    assert_eq!(pool.block_table(&[child], 2).unwrap(), [0, 1]);
}

#[test]
fn a_freed_sequence_is_refused() {
    let mut pool = PagePool::new(3, 4).unwrap();
    let id = pool.allocate(1).unwrap();
    pool.free(id).unwrap();
    assert!(pool.free(id).is_err() && pool.fork(id).is_err() && pool.extend(id, 1).is_err());
    assert_eq!(pool.free_pages(), 3);
}
