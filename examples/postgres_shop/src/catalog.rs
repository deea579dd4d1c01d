//! The handlers. All that they know of the cache is to give a page the tags of its rows, and perhaps a lifetime.

use crate::database::Database;
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use tower_stampede::{Lifetime, Tags};

pub fn routes(database: Database, listing_lifetime: Lifetime) -> Router {
    Router::new()
        .route("/products/{id}", get(product).patch(set_price))
        .route("/products/{id}/price", get(price))
        .route("/categories/{id}", get(move |database, id| category(database, id, listing_lifetime)))
        .with_state(database)
}

async fn product(State(database): State<Database>, Path(id): Path<i32>) -> Result<Response, Failure> {
    let sql = "SELECT row_to_json(page)::text, category
               FROM products JOIN categories ON categories.id = category,
                    LATERAL (SELECT products.id, products.name, cents, categories.name AS category_name) page
               WHERE products.id = $1";
    Ok(match database.query(sql, &[&id]).await? {
        Some(row) => {
            page([format!("product:{id}"), format!("category:{}", row.get::<_, i32>(1))], Some(row.get(0)))
        }
        None => page([format!("product:{id}")], None),
    })
}

/// For the checkout, which must not see an old price. Its route bypasses the cache.
async fn price(State(database): State<Database>, Path(id): Path<i32>) -> Result<Response, Failure> {
    let row = database.query("SELECT cents::text FROM products WHERE id = $1", &[&id]).await?;
    Ok(page([], row.map(|row| row.get(0))))
}

/// The listing has a tag of its own, so that one product's change leaves its neighbours' pages cached.
async fn category(
    State(database): State<Database>,
    Path(id): Path<i32>,
    lifetime: Lifetime,
) -> Result<Response, Failure> {
    let sql = "SELECT json_build_object('id', id, 'name', name, 'products',
                   ARRAY(SELECT products FROM products WHERE category = $1 ORDER BY cents, id LIMIT 10))::text
               FROM categories WHERE id = $1";
    let json = database.query(sql, &[&id]).await?.map(|row| row.get(0));
    Ok((lifetime, page([format!("category:{id}"), format!("listing:{id}")], json)).into_response())
}

/// The cache invalidates this path before the answer leaves. The outbox reaches the listing a moment later.
async fn set_price(
    State(database): State<Database>,
    Path(id): Path<i32>,
    Json(cents): Json<i32>,
) -> Result<StatusCode, Failure> {
    if cents < 0 {
        return Ok(StatusCode::UNPROCESSABLE_ENTITY);
    }
    let row =
        database.query("UPDATE products SET cents = $2 WHERE id = $1 RETURNING id", &[&id, &cents]).await?;
    Ok(row.map_or(StatusCode::NOT_FOUND, |_| StatusCode::NO_CONTENT))
}

/// An absence is tagged too, so that it ends when its row is inserted.
fn page<const N: usize>(tags: [String; N], json: Option<String>) -> Response {
    let tags = Tags::new(tags);
    match json {
        Some(json) => (tags, [("content-type", "application/json")], json).into_response(),
        None => (StatusCode::NOT_FOUND, tags, ()).into_response(),
    }
}

/// A 500, which the breaker counts and for which the cache serves a stale page if it has one.
struct Failure(anyhow::Error);

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        tracing::warn!("a query failed: {:#}", self.0);
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}
