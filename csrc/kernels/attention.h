// Paged attention, with one arithmetic for prompts, decoding and draft verification.
//
// The context is cut into segments at fixed absolute positions. A query gets a softmax of its own
// over each segment, and these partial results are merged in order. Masked positions add exact
// zeros, so neither the queries beside it nor the thread that ran a segment can change its bits.
//
// A shard is a shorter context with smaller blocks: below, positions count only what it holds.
#pragma once

#include "cache.h"
#include "elementwise.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kSegment = 128;
// Queries that share a pass over a segment: their scores (24 KiB) stay in L1.
constexpr int kQueryBand = 48;
// With fewer bands than this for each thread, threads take segments instead,
constexpr int kBandsPerThread = 4;
// unless the partial results would outgrow this.
constexpr size_t kMostPartialBytes = 32 << 20;

// A softmax over part of the context. `width` weighted sums of values follow it in memory.
struct alignas(kCacheLine) Partial {
  float peak, mass;

  static size_t bytes(int width) { return sizeof(Partial) + width * sizeof(float); }
  float* sums() { return reinterpret_cast<float*>(this + 1); }

  void clear(int width) {
    peak = -kInfinity, mass = 0;
    std::fill_n(sums(), width, 0.0f);
  }

  void merge(Partial& next, int width) {
    if (!(next.mass > 0)) return;
    const float new_peak = std::max(peak, next.peak);
    const Floats ours = exp(peak - new_peak), theirs = exp(next.peak - new_peak);
    for (int i = 0; i < width; i += kTile) {
      store(sums() + i, fma(load(next.sums() + i), theirs, load(sums() + i) * ours));
    }
    peak = new_peak, mass = next.mass * first(theirs) + mass * first(ours);
  }
};

// Partial results at a fixed distance from each other.
struct Partials {
  char* start;
  size_t stride;

  Partial& operator[](size_t index) const {
    return *reinterpret_cast<Partial*>(start + index * stride);
  }
};

template <class Element>
class Attention {
 public:
  Attention(const Attend& op, Worker& worker)
      : op_(op),
        worker_(worker),
        cache_(op.cache),
        size_(op.cache.head_size),
        width_(op.cache.padded_head_size()),
        group_(op.query_heads / op.cache.heads),
        block_size_(op.layout.block_size / op.shard.size),
        partial_bytes_(Partial::bytes(width_)) {
    const size_t band_bytes = kQueryBand * partial_bytes_;
    const size_t floats = kQueryBand * (width_ + kSegment) + kPanels * kTile * width_;
    auto* scratch = static_cast<char*>(worker.own_scratch(2 * band_bytes + floats * sizeof(float)));
    totals_ = {scratch, partial_bytes_};
    latest_ = {scratch + band_bytes, partial_bytes_};
    queries_ = reinterpret_cast<float*>(scratch + 2 * band_bytes);
    scores_ = queries_ + kQueryBand * width_;
    gathered_ = reinterpret_cast<Element*>(scores_ + kQueryBand * kSegment);
  }

  void run() {
    const std::vector<Band> bands = list_bands();
    int most_segments = 0;
    for (const Band& band : bands) most_segments = std::max(most_segments, band.segments());
    const size_t partial_bytes = bands.size() * kQueryBand * most_segments * partial_bytes_;
    const int threads = worker_.team_size();
    if (threads > 1 && most_segments > 1 && int(bands.size()) < kBandsPerThread * threads &&
        partial_bytes <= kMostPartialBytes) {
      return share_segments(bands, most_segments);
    }
    // Later bands of a prompt see more context, so they go first.
    worker_.deal(bands.size(), [&](int item) { attend(bands[bands.size() - 1 - item]); });
  }

 private:
  // Consecutive queries of one span that share a key head. Query q of that head is member
  // q % group of row q / group.
  struct Band {
    const int32_t* blocks;
    int head, first_query, queries;
    int span_first, span_last;  // positions
    int begin = 0, end = 0;     // the positions that any of them sees

    int first_segment() const { return begin / kSegment; }
    int segments() const { return ceil_div(end, kSegment) - first_segment(); }
  };

  std::vector<Band> list_bands() const {
    const Layout& layout = op_.layout;
    std::vector<Band> bands;
    for (int span = 0; span < *layout.spans; ++span) {
      const int32_t* blocks = layout.block_tables + size_t(layout.slots[span]) * layout.table_width;
      const int32_t* rows = layout.span_starts + span;
      const int last = rows[1] * group_;
      for (int head = 0; head < op_.cache.heads; ++head) {
        for (int query = rows[0] * group_; query < last; query += kQueryBand) {
          const int count = std::min(kQueryBand, last - query);
          Band band{
              blocks, head, query, count, layout.positions[rows[0]], layout.positions[rows[1] - 1]};
          band.begin = begin(band, query), band.end = end(band, query + count - 1);
          bands.push_back(band);
        }
      }
    }
    return bands;
  }

  int position(int query) const { return op_.layout.positions[query / group_]; }
  int end(const Band& band, int query) const {
    return op_.shard.before((op_.softmax.whole_span ? band.span_last : position(query)) + 1);
  }
  int begin(const Band& band, int query) const {
    const int last = op_.softmax.anchored ? band.span_first : position(query);
    const int window = op_.softmax.window;
    return op_.shard.before(op_.softmax.chunked ? last - last % window
                                                : std::max(0, last - (window - 1)));
  }

  size_t offset(const Band& band, int index) const {
    const size_t query = band.first_query + index;
    return (query / group_ * op_.query_heads + band.head * group_ + query % group_) * size_;
  }

  void attend(const Band& band) {
    load_queries(band);
    for (int index = 0; index < band.queries; ++index) start(band, index, totals_[index]);
    for (int segment = 0; segment < band.segments(); ++segment) {
      attend_segment(band, segment, latest_);
      for (int index = 0; index < band.queries; ++index)
        totals_[index].merge(latest_[index], width_);
    }
    for (int index = 0; index < band.queries; ++index) write(band, index, totals_[index]);
  }

  void share_segments(const std::vector<Band>& bands, int most_segments) {
    int tallest = 0;
    for (const Band& band : bands) tallest = std::max(tallest, band.queries);
    const int items = bands.size() * most_segments;
    const size_t item_bytes = tallest * partial_bytes_;
    auto* shared = static_cast<char*>(worker_.shared_scratch(items * item_bytes));
    const auto partials = [&](int item) {
      return Partials{shared + item * item_bytes, partial_bytes_};
    };
    worker_.split(items, [&](int item) {
      const Band& band = bands[item / most_segments];
      if (item % most_segments >= band.segments()) return;
      load_queries(band);
      attend_segment(band, item % most_segments, partials(item));
    });
    worker_.split(bands.size() * tallest, [&](int item) {
      const int which = item / tallest, index = item % tallest;
      if (index >= bands[which].queries) return;
      start(bands[which], index, totals_[0]);
      for (int segment = 0; segment < bands[which].segments(); ++segment) {
        totals_[0].merge(partials(which * most_segments + segment)[index], width_);
      }
      write(bands[which], index, totals_[0]);
    });
  }

  // A sink is a logit with no value, so it is what a query's total starts from.
  void start(const Band& band, int index, Partial& total) const {
    total.clear(width_);
    if (op_.softmax.sinks == nullptr) return;
    total.peak = op_.softmax.sinks[offset(band, index) / size_ % op_.query_heads], total.mass = 1;
  }

  void load_queries(const Band& band) {
    for (int index = 0; index < band.queries; ++index) {
      const float* query = op_.queries + offset(band, index);
      for (int i = 0; i < size_; ++i) queries_[index * width_ + i] = query[i] * op_.softmax.scale;
    }
  }

  void write(const Band& band, int index, Partial& total) const {
    float* out = op_.out + offset(band, index);
    if (op_.log_sum_exp != nullptr) {
      op_.log_sum_exp[offset(band, index) / size_] = total.peak + std::log(total.mass);
      if (total.mass == 0) return void(std::fill_n(out, size_, 0.0f));
    }
    for (int i = 0; i < size_; i += kTile)
      store(out + i, load(total.sums() + i) / total.mass, size_ - i);
  }

  // While keys are scored their values are fetched, and while those are summed, the next keys.
  __attribute__((flatten)) void attend_segment(const Band& band, int segment, Partials partials) {
    const int origin = (band.first_segment() + segment) * kSegment;
    const int from = std::max(origin, band.begin / kTile * kTile);
    const int to = std::min(origin + kSegment, band.end);
    for_row_tiles<kPanels>(ceil_div(to - from, kTile), [&]<int Panels>(int tile) {
      const int position = from + tile * kTile;
      score<Panels>(band, position, scores_ + position - origin);
    });
    for (int index = 0; index < band.queries; ++index) {
      const int query = band.first_query + index;
      float* scores = scores_ + index * kSegment + from - origin;
      if (op_.softmax.soft_cap > 0) cap(scores, to - from, op_.softmax.soft_cap);
      partials[index].clear(width_);
      soften(scores, to - from, begin(band, query) - from, end(band, query) - from,
             partials[index]);
    }
    for (int position = from; position < to; position += kTile) {
      const int later = position + kSegment < band.end ? position + kSegment : position;
      const Element* upcoming = cache_.key(kv_slot(band, later), band.head);
      if constexpr (kScaled<Element>) {
        __builtin_prefetch(cache_.scale(kv_slot(band, later), band.head, kKeys));
      }
      apply_scales(band, position, kValues, scores_ + position - origin);
      weigh(band.queries, scores_ + position - origin, values(band, position),
            std::min(kTile, to - position), partials, upcoming);
    }
  }

  template <int Panels>
  void score(const Band& band, int position, float* scores) {
    const Element *panels[Panels], *upcoming[Panels];
    for (int panel = 0; panel < Panels; ++panel) {
      panels[panel] = keys(band, position + panel * kTile, gathered_ + panel * kTile * width_);
      upcoming[panel] = cache_.value(kv_slot(band, position + panel * kTile), band.head);
    }
    for_row_tiles<kFloatRows>(band.queries, [&]<int Rows>(int index) {
      Floats dots[Panels][Rows] = {};
      multiply_add(dots, queries_ + index * width_, width_, panels, kTile, size_, upcoming);
      for_each_sum(dots, [&](Floats dot, int panel, int row) {
        store(scores + (index + row) * kSegment + panel * kTile, dot);
      });
    });
    for (int i = 0; i < Panels * kTile; i += kTile)
      apply_scales(band, position + i, kKeys, scores + i);
  }

  // Codes are multiplied as they are. A key's scale goes on its score, and a value's on its weight.
  void apply_scales(const Band& band, int position, Half half, float* scores) const {
    if constexpr (kScaled<Element>) {
      const Floats factors = scales(band, position, half);
      for (float* row = scores; row < scores + band.queries * kSegment; row += kSegment) {
        store(row, load(row) * factors);
      }
    }
  }

  __attribute__((noinline)) static void cap(float* scores, int count, float cap) {
    for (int i = 0; i < count; i += kTile) store(scores + i, tanh(load(scores + i) / cap) * cap);
  }

  // Turns `count` scores into unnormalised weights, of which only [from, to) are not zero.
  static void soften(float* scores, int count, int from, int to, Partial& partial) {
    const int padded = round_up(count, kTile);
    from = std::clamp(from, 0, count), to = std::clamp(to, from, count);
    if (from == to) return void(std::fill_n(scores, padded, 0.0f));
    std::fill(scores, scores + from, -kInfinity);
    std::fill(scores + to, scores + padded, -kInfinity);
    Floats peaks = -kInfinity, masses = 0;
    for (int i = 0; i < padded; i += kTile) peaks = max(peaks, load(scores + i));
    const float peak = largest(peaks);
    for (int i = 0; i < padded; i += kTile) {
      const Floats weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      masses = masses + weights;
    }
    partial.peak = peak, partial.mass = sum(masses);
  }

  void weigh(int queries, const float* weights, const Element* values, int count, Partials partials,
             const Element* upcoming) const {
    for_row_tiles<kFloatRows>(queries, [&]<int Rows>(int index) {
      for_row_tiles<kPanels>(width_ / kTile, [&]<int Panels>(int tile) {
        const Element *panels[Panels], *ahead[Panels];
        for (int panel = 0; panel < Panels; ++panel) {
          panels[panel] = values + (tile + panel) * kTile;
          ahead[panel] = upcoming + (tile + panel) * kTile * kTile;
        }
        const auto at = [&](int panel, int row) {
          return partials[index + row].sums() + (tile + panel) * kTile;
        };
        Floats sums[Panels][Rows];
        for_each_sum(sums, [&](Floats& sum, int panel, int row) { sum = load(at(panel, row)); });
        multiply_add(sums, weights + index * kSegment, kSegment, panels, width_, count, ahead);
        for_each_sum(sums, [&](Floats sum, int panel, int row) { store(at(panel, row), sum); });
      });
    });
  }

  int kv_slot(const Band& band, int position) const {
    return band.blocks[position / block_size_] * block_size_ + position % block_size_;
  }

  // Blocks that are not whole tiles scatter a tile's positions, which then need copying together.
  // Those that the band cannot see are skipped, as their blocks may have been freed.
  template <class Body>
  void for_each_lane(const Band& band, int position, Body&& body) const {
    const int end = std::min(kTile, band.end - position);
    for (int lane = std::max(0, band.begin - position); lane < end; ++lane) {
      body(lane, kv_slot(band, position + lane));
    }
  }

  const Element* keys(const Band& band, int position, Element* gathered) {
    if (block_size_ % kTile == 0) return cache_.key(kv_slot(band, position), band.head);
    for_each_lane(band, position, [&](int lane, int source) {
      const Element* key = cache_.key(source, band.head);
      Element* copy = gathered + lane;  // locals, which the stores cannot alias
      for (int i = 0, size = size_; i < size; ++i) copy[i * kTile] = key[i * kTile];
    });
    return gathered;
  }

  const Element* values(const Band& band, int position) {
    if (block_size_ % kTile == 0) return cache_.value(kv_slot(band, position), band.head);
    // Skipped lanes weigh nothing, but zero times a leftover NaN would not be zero.
    if (position < band.begin) std::fill_n(gathered_, kTile * width_, Element{});
    for_each_lane(band, position, [&](int lane, int source) {
      std::copy_n(cache_.value(source, band.head), width_, gathered_ + lane * width_);
    });
    return gathered_;
  }

  Floats scales(const Band& band, int position, Half half) const {
    if (block_size_ % kTile == 0)
      return load(cache_.scale(kv_slot(band, position), band.head, half));
    BFloat16 lanes[kTile] = {};
    for_each_lane(band, position, [&](int lane, int source) {
      lanes[lane] = *cache_.scale(source, band.head, half);
    });
    return load(lanes);
  }

  const Attend& op_;
  Worker& worker_;
  const CacheView<Element> cache_;
  const int size_, width_, group_, block_size_;
  const size_t partial_bytes_;
  Partials totals_, latest_;
  float *queries_, *scores_;
  Element* gathered_;
};

inline void execute(const Attend& op, Worker& worker) {
  with_cache_element(op.cache.format,
                     [&]<class Element>() { Attention<Element>(op, worker).run(); });
}

}  // namespace outrider::OUTRIDER_ISA
