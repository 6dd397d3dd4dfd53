#include <random>
#include <stdexcept>
#include <string>

#include "attribute_oracle.h"
#include "attributes.h"
#include "check.h"

using oracle::Pair;

template <class T>
static T parse(const char* text) {
  const char* keys[] = {"ctx_group", "key"};
  const char* values[] = {"not ours", text};
  return roikit::mxnet::Attributes(keys, values, 2).required<T>("key");
}

template <class T>
static bool refused(const char* text) {
  try {
    parse<T>(text);
  } catch (const std::invalid_argument& error) {
    return std::string(error.what()).rfind("key: ", 0) == 0;
  }
  return false;
}

// Texts strung together from pieces of good ones.
static void random_texts_match_the_oracle() {
  const char* pieces[] = {"7", "0", "1",  "-", ",",    ", ",  " ",  ".",   "e",    "L",
                          "+", "(", "]",  "x", "\t\n", "\v",  "25", "max", "None", "True",
                          "7", "3", "4,", "f", "e308", "9223372036854775807"};
  const char* brackets[][2] = {{"", ""}, {"(", ")"}, {" [", "] "}};
  std::mt19937 random(1);
  int accepted = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    std::string text = brackets[turn % 3][0];
    for (int left = random() % 5; left > 0; --left) text += pieces[random() % std::size(pieces)];
    accepted += oracle::check((text + brackets[turn % 3][1]).c_str()) > 0;
  }
  CHECK(accepted > 300);
}

int main() {
  random_texts_match_the_oracle();

  for (const char* text : {"(7, 3)", "[7,3]", " ( 7 , 3 , ) ", "(7L, 3L)"}) {
    CHECK((parse<Pair>(text) == Pair{7, 3}));
  }
  CHECK((parse<Pair>("7") == Pair{7, 7}));
  for (const char* text : {"", "(", "()", "(,)", "(7,)", "(7, 7]", "(1, 2, 3)", "(7.5, 7)", "None"}) {
    CHECK(refused<Pair>(text));
  }

  CHECK(parse<int64_t>("-1") == -1 && parse<int64_t>("+2") == 2);
  for (const char* text : {"", "L", "+", "+-2", "2x", "1.5", "99999999999999999999"}) {
    CHECK(refused<int64_t>(text));
  }

  CHECK(parse<double>("6.25e-02") == 0.0625 && parse<double>("1") == 1);
  CHECK(parse<double>("0.5f") == 0.5);
  for (const char* text : {"", "0,5", "1 2", "nan", "inf", "1e999", "\f6"}) {
    CHECK(refused<double>(text));
  }

  using Reals = std::vector<double>;
  CHECK((parse<Reals>("(0.25, 1 ,2e0)") == Reals{0.25, 1, 2} && parse<Reals>("[3,]") == Reals{3}));
  for (const char* text : {"1", "()", "(1,,2)", "(1, x)"}) CHECK(refused<Reals>(text));

  CHECK(parse<bool>("True") && parse<bool>("1") && !parse<bool>("false"));
  CHECK(parse<bool>("TRUE"));
  CHECK(refused<bool>("yes"));

  CHECK(roikit::mxnet::Attributes(nullptr, nullptr, 0).optional<int64_t>("key", 3) == 3);
}
