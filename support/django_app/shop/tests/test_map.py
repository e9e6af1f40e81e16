from django.test import TestCase, TransactionTestCase
from shop.agents import support
from shop.tests.base import Shop

from agents_sync.django.models import SavedResult


class Resuming(Shop):
    def test_only_new_rows_run_and_all_go_with_their_user(self):
        def outcomes(*rows):
            pairs = support.map(rows, resume="night", tenant_id="1", user_id=self.ann)
            return [(each.output, each.run_id) for _, each in pairs]

        a, b = outcomes("a", "b")
        second = outcomes("b", "c", "a")
        self.assertEqual((second[0], second[1][0], second[2]), (b, "You said: c", a))
        self.assertEqual(SavedResult.objects.count(), 4)  # One is the job's settings.
        # A second database is erased only once the user's deletion has been committed.
        with TestCase.captureOnCommitCallbacks(execute=True):
            self.ann.delete()
        self.assertEqual(SavedResult.objects.count(), 0)


class InOneTransaction(Resuming, TestCase):
    pass


class WithRealTransactions(Resuming, TransactionTestCase):
    pass
