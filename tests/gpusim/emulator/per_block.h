/* The emulator's state is global, and describes the running block. What is registered here changes places with a spare
 * copy when another block takes over. */
#pragma once

#include <algorithm>

#pragma GCC visibility push(hidden)

namespace gpusim
{

class PerBlock
{
      public:
	template <class T>
	explicit PerBlock(T *items, size_t count = 1) noexcept
	    : swap(swap_as<T>), items(items), count(count), next(first)
	{
		first = this;
	}

	static void swap_all()
	{
		for (PerBlock *state = first; state; state = state->next)
			state->swap(*state);
	}

      private:
	template <class T>
	static void swap_as(PerBlock &state)
	{
		T *items = static_cast<T *>(state.items);

		if (!state.spare) /* never destroyed: a process may exit while a kernel runs */
			state.spare = new T[state.count]();
		std::swap_ranges(items, items + state.count, static_cast<T *>(state.spare));
	}

	static inline PerBlock *first;

	void (*swap)(PerBlock &);
	void *items, *spare = nullptr;
	size_t count;
	PerBlock *next;
};

} // namespace gpusim

#pragma GCC visibility pop
